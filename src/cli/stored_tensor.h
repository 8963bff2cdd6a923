// What the tensor file formats have in common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <istream>
#include <span>
#include <string>

#include "epifuse/tensor.h"

namespace epifuse::cli {

/// A dense tensor in a file that is known to be long enough for it.
struct StoredTensor {
  /// Its `data` is null.
  Tensor layout;
  std::int64_t offset = 0;
  bool big_endian = false;
};

/// The bytes of a dense tensor. Throws an InputError for a shape that is negative, too deep or too large to address.
std::int64_t dense_bytes(DType dtype, const Shape& shape);

std::int64_t stream_size(std::istream& file);
/// Throws an InputError, before it allocates, if the file ends before `offset + count`.
std::string read_text(std::istream& file, std::int64_t offset, std::uint64_t count);

std::uint64_t from_little_endian(std::string_view bytes);
std::string to_little_endian(std::uint64_t value, int bytes);

/// Reads the elements in this machine's byte order. `into` holds `dense_bytes`.
void read_elements(std::istream& file, const StoredTensor& stored, std::span<std::byte> into);

/// For comparing extensions.
std::string lower_case(std::string text);

/// Text from a file, made short and harmless enough to show in a message.
std::string printable(std::string_view text);

}  // namespace epifuse::cli
