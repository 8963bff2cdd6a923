// Any bytes are either read as a tensor that lies within them, or refused with an InputError.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <vector>

#include "cli/input_error.h"
#include "cli/npy.h"
#include "cli/safetensors.h"

namespace {

using namespace epifuse::cli;

template <class ReadHeader>
void try_reading(const std::string& bytes, ReadHeader read_header) {
  std::istringstream file(bytes);
  StoredTensor stored;
  try {
    stored = read_header(file);
  } catch (const InputError&) {
    return;
  }
  const std::int64_t size = dense_bytes(stored.layout.dtype, stored.layout.shape);
  if (stored.offset < 0 || size > std::ssize(bytes) - stored.offset) std::abort();
  std::vector<std::byte> elements(size);
  read_elements(file, stored, elements);
}

void try_every_reader(const std::string& bytes) {
  try_reading(bytes, read_npy_header);
  try_reading(bytes, [](std::istream& file) { return read_safetensors_header(file, std::nullopt); });
  try_reading(bytes, [](std::istream& file) { return read_safetensors_header(file, "x"); });
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  try_every_reader(bytes);
  // Again with the first line as a header of the right length, which mutations would hardly ever keep.
  const std::size_t newline = bytes.find('\n');
  const std::size_t header = newline == std::string::npos ? size : newline + 1;
  try_every_reader(std::string("\x93NUMPY\x02") + '\0' + to_little_endian(header, 4) + bytes);
  try_every_reader(to_little_endian(header, 8) + bytes);
  return 0;
}
