#include "cli/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "cli/input_error.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

using Json = nlohmann::json;
using Range = std::pair<std::int64_t, std::int64_t>;

constexpr int kLengthBytes = 8;
/// Room for some 100,000 tensors. Parsing takes many times a header's size in memory.
constexpr std::uint64_t kMaxHeaderBytes = 16 << 20;
constexpr const char* kMetadata = "__metadata__";

// In the order of DType.
constexpr std::array<std::string_view, 12> kTypeNames = {"BOOL",    "U8",      "I8",  "I16",  "I32", "I64",
                                                         "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64"};

/// An entry's list of whole numbers.
Shape integers(const Json& entry, const std::string& key, const char* field) {
  const auto list = entry.find(field);
  const auto fits = [](const Json& item) { return item.is_number_unsigned() && item.get<std::int64_t>() >= 0; };
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), fits)) {
    refuse("the \"{}\" of '{}' is not a list of whole numbers", field, printable(key));
  }
  return list->get<Shape>();
}

Range byte_range(const Json& entry, const std::string& key) {
  const Shape ends = integers(entry, key, "data_offsets");
  if (ends.size() != 2 || ends[0] > ends[1]) refuse("the \"data_offsets\" of '{}' are not a range", printable(key));
  return {ends[0], ends[1]};
}

DType element_type(const Json& entry, const std::string& key) {
  const auto field = entry.find("dtype");
  if (field == entry.end() || !field->is_string()) refuse("'{}' has no \"dtype\"", printable(key));
  const auto& name = field->get_ref<const std::string&>();
  const auto* found = std::ranges::find(kTypeNames, name);
  if (found == kTypeNames.end()) {
    refuse("'{}' has the type {}, which is none of {}", printable(key), printable(name), fmt::join(kTypeNames, ", "));
  }
  return static_cast<DType>(found - kTypeNames.begin());
}

/// Other tensors may have types that we lack, so their ranges are all that is checked.
void check_coverage(const Json& header, std::int64_t data_bytes) {
  std::vector<Range> ranges;
  for (const auto& [key, entry] : header.items()) ranges.push_back(byte_range(entry, key));
  std::ranges::sort(ranges);
  std::int64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != covered) refuse("its tensors {} at byte {}", begin < covered ? "overlap" : "leave a gap", covered);
    covered = end;
  }
  if (covered != data_bytes) {
    refuse("{}: its header lists {} bytes of tensors, and {} follow it",
           covered > data_bytes ? "it is truncated" : "it is too long", covered, data_bytes);
  }
}

std::string list_keys(const Json& header) {
  constexpr std::size_t kMostShown = 12;
  std::vector<std::string> keys;
  for (auto entry = header.begin(); entry != header.end() && keys.size() < kMostShown; ++entry) {
    keys.push_back(printable(entry.key()));
  }
  if (header.size() > kMostShown) keys.push_back(fmt::format("and {} more", header.size() - kMostShown));
  return keys.empty() ? "none" : fmt::to_string(fmt::join(keys, ", "));
}

std::string choose_key(const Json& header, const std::optional<std::string>& key) {
  if (key && header.contains(*key)) return *key;
  if (key) refuse("it has no tensor '{}'; its tensors are: {}", printable(*key), list_keys(header));
  if (header.size() != 1) refuse("name a tensor, as in FILE.safetensors:KEY; its tensors are: {}", list_keys(header));
  return header.begin().key();
}

}  // namespace

StoredTensor read_safetensors_header(std::istream& file, const std::optional<std::string>& key) {
  const std::uint64_t length = from_little_endian(read_text(file, 0, kLengthBytes));
  if (length > kMaxHeaderBytes) {
    refuse("it is not a safetensors file: its header claims {} bytes, and the limit is {}", length, kMaxHeaderBytes);
  }
  Json header = Json::parse(read_text(file, kLengthBytes, length), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) refuse("it is not a safetensors file: its header is not a JSON object");
  header.erase(kMetadata);
  const std::int64_t data_at = kLengthBytes + static_cast<std::int64_t>(length);
  check_coverage(header, stream_size(file) - data_at);

  const std::string name = choose_key(header, key);
  const Json& entry = header.at(name);
  const DType dtype = element_type(entry, name);
  const Shape shape = integers(entry, name, "shape");
  const auto [begin, end] = byte_range(entry, name);
  if (const std::int64_t needed = dense_bytes(dtype, shape); needed != end - begin) {
    refuse("'{}' is {}, which is {} bytes, and its range has {}", printable(name), describe(dtype, shape), needed,
           end - begin);
  }
  return {{.dtype = dtype, .shape = shape, .strides = contiguous_strides(shape)}, data_at + begin};
}

std::string safetensors_header(std::span<const OutputType> tensors) {
  Json header = Json::object();
  std::int64_t offset = 0;
  for (const OutputType& tensor : tensors) {
    if (tensor.name == kMetadata) refuse("safetensors reserves the name {}; rename that output", kMetadata);
    const std::int64_t end = offset + dense_bytes(tensor.dtype, tensor.shape);
    header[tensor.name] = {{"dtype", kTypeNames.at(static_cast<std::size_t>(tensor.dtype))},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  return to_little_endian(text.size(), kLengthBytes) + text;
}

}  // namespace epifuse::cli
