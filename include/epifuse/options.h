// The choices that a program is compiled with.
#pragma once

#include <cstdint>
#include <optional>

#include "epifuse/tensor.h"

namespace epifuse {

enum class Backend : std::uint8_t { Auto, Hopper, Portable, Cutlass, Cpu };

struct Options {
  /// The type of outputs that are neither cast nor reduced. By default A's, or bfloat16 for fp8 and int8.
  std::optional<DType> out_dtype;
  /// Leave fp8 sums in the tensor cores instead of promoting them to float32 every 128 of K.
  bool fast_accum = false;
  /// Let float32 operands be rounded to tf32.
  bool tf32 = false;
  /// Time the best candidates on first use, and keep the winner on disk.
  bool tune = false;
  /// The most SMs to occupy; 0 is all of them.
  int max_sms = 0;
  Backend backend = Backend::Auto;
};

}  // namespace epifuse
