#include "cli/stored_tensor.h"

#include <algorithm>
#include <bit>

#include "cli/input_error.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

static_assert(std::endian::native == std::endian::little, "files are written as memory holds them");

constexpr std::size_t kMaxRank = 8;

void read_at(std::istream& file, std::int64_t offset, char* into, std::size_t count) {
  if (count > 0 && !file.seekg(offset).read(into, static_cast<std::streamsize>(count))) {
    refuse("{} bytes at offset {} cannot be read", count, offset);
  }
}

}  // namespace

std::int64_t dense_bytes(DType dtype, const Shape& shape) {
  if (shape.size() > kMaxRank) refuse("the rank is {}, and the limit is {}", shape.size(), kMaxRank);
  // Empty dims count as 1 here, because an empty tensor's strides must not overflow either.
  std::int64_t bound = bytes_of(dtype);
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bound, std::max<std::int64_t>(size, 1), &bound)) {
      refuse("no tensor can be {}", describe(dtype, shape));
    }
  }
  return element_count(shape) * bytes_of(dtype);
}

std::int64_t stream_size(std::istream& file) {
  const std::int64_t size = file.seekg(0, std::ios::end).tellg();
  if (size < 0) refuse("its length cannot be found; a tensor must be in a regular file");
  return size;
}

std::string read_text(std::istream& file, std::int64_t offset, std::uint64_t count) {
  const std::int64_t size = stream_size(file);
  if (offset > size || count > static_cast<std::uint64_t>(size - offset)) {
    refuse("it is truncated: the file has {} bytes, and its header needs {} from offset {}", size, count, offset);
  }
  std::string text(count, '\0');
  read_at(file, offset, text.data(), text.size());
  return text;
}

std::uint64_t from_little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte) value = value << 8 | static_cast<unsigned char>(*byte);
  return value;
}

std::string to_little_endian(std::uint64_t value, int bytes) {
  std::string text;
  for (int i = 0; i < bytes; ++i, value >>= 8) text += static_cast<char>(value & 0xFF);
  return text;
}

void read_elements(std::istream& file, const StoredTensor& stored, std::span<std::byte> into) {
  read_at(file, stored.offset, reinterpret_cast<char*>(into.data()), into.size());
  if (stored.big_endian) {
    const int width = bytes_of(stored.layout.dtype);
    for (auto element = into.begin(); element != into.end(); element += width) std::reverse(element, element + width);
  }
  if (stored.layout.dtype == DType::Bool) {
    for (std::byte& flag : into) flag = static_cast<std::byte>(flag != std::byte{0});
  }
}

std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  std::string shown(text.substr(0, kLongest));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return text.size() > kLongest ? shown + "..." : shown;
}

}  // namespace epifuse::cli
