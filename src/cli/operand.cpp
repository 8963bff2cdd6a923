#include "cli/operand.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <memory>

#include "cli/input_error.h"
#include "cli/npy.h"
#include "cli/random_data.h"
#include "cli/safetensors.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

constexpr std::string_view kTransposed = ":T";

// In the order of DType.
constexpr std::array<std::string_view, 12> kSpecTypes = {"bool", "u8",   "i8",  "i16",  "i32", "i64",
                                                         "e4m3", "e5m2", "f16", "bf16", "f32", "f64"};

template <class T>
std::optional<T> parse_whole(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::optional<Number> parse_number(std::string text) {
  if (text == "True" || text == "true") return true;
  if (text == "False" || text == "false") return false;
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  if (const auto integer = parse_whole<std::int64_t>(text)) return *integer;
  if (const auto real = parse_whole<double>(text)) return *real;
  return std::nullopt;
}

Shape parse_shape(std::string_view sizes) {
  Shape shape;
  for (std::size_t start = 0; !sizes.empty() && start <= sizes.size();) {
    const std::size_t end = std::min(sizes.find('x', start), sizes.size());
    const auto size = parse_whole<std::int64_t>(sizes.substr(start, end - start));
    if (!size) refuse("a spec's sizes are whole numbers joined by x, as in bf16:4096x1024 or bf16:1024x4096:T");
    shape.push_back(*size);
    start = end + 1;
  }
  return shape;
}

Operand parse_spec(DType dtype, std::string_view sizes, std::uint64_t seed) {
  const bool column_major = sizes.ends_with(kTransposed);
  if (column_major) sizes.remove_suffix(kTransposed.size());
  const Shape shape = parse_shape(sizes);
  const std::int64_t count = dense_bytes(dtype, shape) / bytes_of(dtype);
  Shape strides = contiguous_strides(shape);
  if (column_major) {
    if (shape.size() < 2) refuse(":T swaps the storage of the last two dims, and this has {}", shape.size());
    strides[shape.size() - 2] = 1;
    strides.back() = std::max<std::int64_t>(shape[shape.size() - 2], 1);
  }
  return {Tensor{.dtype = dtype, .shape = shape, .strides = strides},
          [=](void* data) { fill_random(data, dtype, count, seed); }};
}

template <class ReadHeader>
Operand open_file(const std::string& path, ReadHeader read_header) {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(path, error);
  if (error) refuse("{}", error.message());
  if (!std::filesystem::is_regular_file(status)) refuse("it is not a regular file");
  const auto file = std::make_shared<std::ifstream>(path, std::ios::binary);
  if (!*file) refuse("{}", std::generic_category().message(errno));
  const StoredTensor stored = read_header(*file);
  const auto bytes = static_cast<std::size_t>(dense_bytes(stored.layout.dtype, stored.layout.shape));
  return {stored.layout, [=](void* data) { read_elements(*file, stored, {static_cast<std::byte*>(data), bytes}); },
          path};
}

Operand open_safetensors(const std::string& path, const std::optional<std::string>& key) {
  return open_file(path, [&](std::istream& file) { return read_safetensors_header(file, key); });
}

/// Nothing if `text` does not name a file.
std::optional<Operand> parse_file(const std::string& text) {
  constexpr std::string_view kBeforeKey = ".safetensors:";
  const std::string lower = lower_case(text);
  if (const std::size_t at = lower.find(kBeforeKey); at != std::string::npos) {
    return open_safetensors(text.substr(0, at + kBeforeKey.size() - 1), text.substr(at + kBeforeKey.size()));
  }
  if (lower.ends_with(".safetensors")) return open_safetensors(text, std::nullopt);
  if (lower.ends_with(".npy")) return open_file(text, read_npy_header);
  return std::nullopt;
}

std::optional<Operand> parse_transposed_file(const std::string& text) {
  std::optional<Operand> operand = parse_file(text.substr(0, text.size() - kTransposed.size()));
  if (!operand) return std::nullopt;
  auto& matrix = std::get<Tensor>(operand->layout);
  if (matrix.shape.size() < 2) refuse(":T swaps the last two dims, and this has {}", matrix.shape.size());
  std::swap(matrix.shape.end()[-1], matrix.shape.end()[-2]);
  std::swap(matrix.strides.end()[-1], matrix.strides.end()[-2]);
  return operand;
}

}  // namespace

Operand parse_operand(const std::string& text, std::uint64_t seed) {
  // A tensor whose own key ends in T comes first.
  try {
    if (std::optional<Operand> stored = parse_file(text)) return *stored;
  } catch (const InputError&) {
    if (!text.ends_with(kTransposed)) throw;
  }
  if (text.ends_with(kTransposed)) {
    if (std::optional<Operand> stored = parse_transposed_file(text)) return *stored;
  }
  if (const std::optional<Number> number = parse_number(text)) return {*number, nullptr};
  if (const std::size_t colon = text.find(':'); colon != std::string::npos) {
    if (const auto dtype = parse_dtype(text.substr(0, colon))) return parse_spec(*dtype, text.substr(colon + 1), seed);
  }
  refuse(
      "an operand is FILE.npy[:T], FILE.safetensors:KEY[:T], a number, or a spec such as bf16:4096x1024, whose type "
      "is one of {}",
      fmt::join(kSpecTypes, " "));
}

std::optional<DType> parse_dtype(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  for (std::size_t index = 0; index < kSpecTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (name == kSpecTypes[index] || name == name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

}  // namespace epifuse::cli
