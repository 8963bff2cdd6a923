#include "cli/npy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "cli/input_error.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::uint64_t kMaxHeaderBytes = 1 << 20;

struct TypeCode {
  std::string_view code;
  DType dtype;
};

constexpr std::array<TypeCode, 9> kTypeCodes = {{
    {"b1", DType::Bool},
    {"u1", DType::UInt8},
    {"i1", DType::Int8},
    {"i2", DType::Int16},
    {"i4", DType::Int32},
    {"i8", DType::Int64},
    {"f2", DType::Float16},
    {"f4", DType::Float32},
    {"f8", DType::Float64},
}};

struct Header {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
};

/// Reads the Python dict that a header is.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Header parse() {
    Header header;
    expect("{");
    items("}", [&] { entry(header); });
    skip_space();
    if (!rest_.empty()) fail("its end");
    if (!header.descr || !header.fortran_order || !header.shape) {
      refuse("its header lacks one of 'descr', 'fortran_order' and 'shape'");
    }
    return header;
  }

 private:
  void entry(Header& header) {
    const std::string_view key = quoted();
    expect(":");
    if (key == "descr") {
      if (accept("[")) refuse("it holds a structured array; save one field of it");
      header.descr = quoted();
    } else if (key == "fortran_order") {
      header.fortran_order = accept("True");
      if (!*header.fortran_order) expect("False");
    } else if (key == "shape") {
      Shape& shape = header.shape.emplace();
      expect("(");
      items(")", [&] { shape.push_back(integer()); });
    } else {
      refuse("its header has the unknown key '{}'", printable(key));
    }
  }

  template <class ReadItem>
  void items(std::string_view closer, ReadItem read_item) {
    while (!accept(closer)) {
      read_item();
      if (!accept(",")) return expect(closer);
    }
  }

  std::string_view quoted() {
    const char quote = accept("\"") ? '"' : '\'';
    if (quote == '\'') expect("'");
    const std::size_t end = rest_.find(quote);
    if (end == std::string_view::npos) fail("a closing quote");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  std::int64_t integer() {
    skip_space();
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc()) fail("a size below 2^63");
    rest_.remove_prefix(end - rest_.data());
    accept("L");  // as Python 2 wrote long integers
    return value;
  }

  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail(fmt::format("`{}`", token));
  }

  [[noreturn]] void fail(std::string_view wanted) const {
    refuse("its header has `{}` in place of {}", printable(rest_.substr(0, 24)), wanted);
  }

  std::string_view rest_;
};

DType parse_type(std::string_view descr) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* found = std::ranges::find(kTypeCodes, code, &TypeCode::code);
  if (found != kTypeCodes.end()) return found->dtype;
  if (code.starts_with('V')) {
    refuse("its elements are raw bytes ('{}') of no stated type; keep bfloat16 and fp8 in a .safetensors file",
           printable(descr));
  }
  refuse("its type '{}' is none of bool, uint8, int8 to int64 and float16 to float64; convert it with `astype`",
         printable(descr));
}

bool has_magic_at(std::istream& file, std::int64_t offset) {
  return stream_size(file) - offset >= std::ssize(kMagic) && read_text(file, offset, kMagic.size()) == kMagic;
}

/// The header's text, and the offset of what follows it.
std::pair<std::string, std::int64_t> read_header_text(std::istream& file) {
  if (!has_magic_at(file, 0)) refuse("it is not a .npy file, as `numpy.save` writes");
  const std::string version = read_text(file, kMagic.size(), 2);
  const int major = static_cast<unsigned char>(version[0]);
  const int minor = static_cast<unsigned char>(version[1]);
  if (major < 1 || major > 3 || minor != 0) refuse("its version is {}.{}, not 1.0, 2.0 or 3.0", major, minor);

  const std::int64_t length_at = std::ssize(kMagic) + 2;
  const int length_bytes = major == 1 ? 2 : 4;
  const std::uint64_t length = from_little_endian(read_text(file, length_at, length_bytes));
  if (length > kMaxHeaderBytes) refuse("its header claims {} bytes, and the limit is {}", length, kMaxHeaderBytes);
  const std::int64_t start = length_at + length_bytes;
  return {read_text(file, start, length), start + static_cast<std::int64_t>(length)};
}

Shape fortran_strides(const Shape& shape) {
  const Shape strides = contiguous_strides({shape.rbegin(), shape.rend()});
  return {strides.rbegin(), strides.rend()};
}

}  // namespace

StoredTensor read_npy_header(std::istream& file) {
  const auto [text, offset] = read_header_text(file);
  const Header header = HeaderParser(text).parse();
  const DType dtype = parse_type(*header.descr);
  const Shape& shape = *header.shape;

  const std::int64_t needed = dense_bytes(dtype, shape);
  const std::int64_t present = stream_size(file) - offset;
  // `numpy.save` may be called again on an open file, and `numpy.load` then gives the first array.
  if (present < needed || (present > needed && !has_magic_at(file, offset + needed))) {
    refuse("{}: its header says {}, which is {} bytes, and {} follow it",
           present < needed ? "it is truncated" : "it is too long", describe(dtype, shape), needed, present);
  }
  const Shape strides = *header.fortran_order ? fortran_strides(shape) : contiguous_strides(shape);
  return {{.dtype = dtype, .shape = shape, .strides = strides}, offset, header.descr->starts_with('>')};
}

DType npy_type(DType dtype) {
  return std::ranges::find(kTypeCodes, dtype, &TypeCode::dtype) == kTypeCodes.end() ? DType::Float32 : dtype;
}

std::string npy_header(DType dtype, const Shape& shape) {
  constexpr std::int64_t kPreambleBytes = kMagic.size() + 4;
  constexpr std::int64_t kDataAlignment = 64;
  std::string dict =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}", bytes_of(dtype) == 1 ? '|' : '<',
                  std::ranges::find(kTypeCodes, dtype, &TypeCode::dtype)->code, fmt::join(shape, ", "),
                  shape.size() == 1 ? "," : "");
  dict.resize(round_up(kPreambleBytes + std::ssize(dict) + 1, kDataAlignment) - kPreambleBytes, ' ');
  dict.back() = '\n';
  return std::string(kMagic) + '\x01' + '\x00' + to_little_endian(dict.size(), 2) + dict;
}

}  // namespace epifuse::cli
