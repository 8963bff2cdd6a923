// An operand as the command line spells it: a file, a number or a spec of random data.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "epifuse/tensor.h"

namespace epifuse::cli {

/// Parsing reads no more than a file's header, so that a command which needs only layouts pays for no data.
struct Operand {
  /// A number, or a dense tensor whose `data` is null.
  Input layout;
  /// Writes a tensor's elements to host memory.
  std::function<void(void* data)> fill;
  /// The file that it reads, or empty.
  std::string path;
};

/// Throws an InputError. `seed` decides a spec's data.
Operand parse_operand(const std::string& text, std::uint64_t seed);

/// A type by its name in specs ("bf16") or in PyTorch ("bfloat16").
std::optional<DType> parse_dtype(std::string_view name);

}  // namespace epifuse::cli
