#include "cli/results.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cli/input_error.h"
#include "cli/npy.h"
#include "cli/safetensors.h"
#include "ir/convert.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

namespace fs = std::filesystem;

/// What NAME_MAX leaves beside ".npy".
constexpr std::size_t kLongestName = 251;

/// Calls `visit(data, count)` on the elements of a contiguous tensor, a piece at a time, converted to `dtype`.
template <class Visitor>
void for_each_piece(const Tensor& tensor, DType dtype, Visitor visit) {
  const std::int64_t total = element_count(tensor.shape);
  const cpu::Array piece = cpu::allocate(dtype, {std::min(total, cpu::kGrain)});
  for (std::int64_t begin = 0; begin < total; begin += cpu::kGrain) {
    const std::int64_t count = std::min(total - begin, cpu::kGrain);
    convert({cpu::element_at(tensor, begin), tensor.dtype}, {piece.data, dtype}, count);
    visit(piece.data, static_cast<std::size_t>(count));
  }
}

void write_elements(OutputFile& file, const Tensor& tensor, DType dtype) {
  const auto write = [&](const void* data, std::size_t count) {
    file.write({static_cast<const char*>(data), count * bytes_of(dtype)});
  };
  if (dtype == tensor.dtype) return write(tensor.data, element_count(tensor.shape));
  for_each_piece(tensor, dtype, write);
}

void write_safetensors(OutputFile& file, std::vector<Result> results) {
  // The widest first leaves every tensor aligned, for readers that map the file.
  std::ranges::stable_sort(results, std::greater(), [](const Result& result) { return bytes_of(result.values.dtype); });
  std::vector<OutputType> types;
  types.reserve(results.size());
  for (const auto& [name, values] : results) types.push_back({name, values.dtype, values.shape});
  file.write(safetensors_header(types));
  for (const Result& result : results) write_elements(file, result.values, result.values.dtype);
}

void write_npy(OutputFile& file, const Tensor& values) {
  file.write(npy_header(npy_type(values.dtype), values.shape));
  write_elements(file, values, npy_type(values.dtype));
}

std::string extension_of(const fs::path& path) { return lower_case(path.extension()); }

}  // namespace

std::string summarize(const Tensor& values) {
  double least = std::numeric_limits<double>::infinity();
  double greatest = -least;
  double sum = 0;
  std::int64_t finite = 0;
  std::int64_t nans = 0;
  for_each_piece(values, DType::Float64, [&](const void* data, std::size_t count) {
    for (const double value : std::span(static_cast<const double*>(data), count)) {
      nans += std::isnan(value) ? 1 : 0;
      if (!std::isfinite(value)) continue;
      least = std::min(least, value);
      greatest = std::max(greatest, value);
      sum += value;
      ++finite;
    }
  });

  std::string text = describe(values.dtype, values.shape);
  if (finite > 0) {
    text += fmt::format("  min {:.6g}  mean {:.6g}  max {:.6g}", least, sum / static_cast<double>(finite), greatest);
  }
  if (const std::int64_t rest = element_count(values.shape) - finite - nans) text += fmt::format("  {} infinite", rest);
  if (nans > 0) text += fmt::format("  {} NaN", nans);
  return text;
}

std::vector<fs::path> result_paths(std::span<const OutputType> outputs, const fs::path& target) {
  const std::string extension = extension_of(target);
  if (extension == ".safetensors") return {target};
  if (!fs::is_directory(target)) {
    if (extension == ".npy" && outputs.size() == 1) return {target};
    if (extension == ".npy") {
      refuse("{} can hold one output, and the program has {}: name a folder or a .safetensors file", target.string(),
             outputs.size());
    }
    if (extension == ".npz" || extension == ".pt" || extension == ".pth") {
      refuse("epifuse writes no {} files: name a .npy file, a .safetensors file or a folder", extension);
    }
  }
  std::vector<fs::path> paths;
  for (const OutputType& output : outputs) {
    // An identifier has no slash, but a path is too much to stake on a rule that is kept elsewhere.
    const std::string& name = output.name;
    if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos || name.size() > kLongestName) {
      refuse("the output '{}' cannot name a file; rename it, or write a .safetensors file", printable(name));
    }
    paths.push_back(target / (name + ".npy"));
  }
  return paths;
}

void save(std::span<const Result> results, const OutputFiles& files) {
  files.write([&](std::size_t index, OutputFile& file) {
    if (extension_of(files.paths()[index]) == ".npy") return write_npy(file, results[index].values);
    write_safetensors(file, {results.begin(), results.end()});
  });
}

}  // namespace epifuse::cli
