// Arithmetic on Python numbers that come from arguments or shapes. It runs on the host, in Python's precision, on each
// call, so that neither a new value nor a new size changes a kernel's text.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/ops.h"

namespace epifuse {

struct NumberStep {
  enum class Kind : std::uint8_t {
    Known,     ///< `value`: a literal, or a size at the traced shapes
    Argument,  ///< the number `Arguments::inputs[input]`
    Apply,     ///< `op` on earlier steps
  };

  Kind kind = Kind::Known;
  Number value;
  int input = 0;
  Op op = Op::Add;
  std::vector<int> operands;
};

struct NumberProgram {
  std::vector<NumberStep> steps;
  /// Inputs whose values shaped the graph (a size, a dim), with those values. Other values need another trace.
  std::vector<std::pair<int, Number>> pinned;
};

/// The value of every step. Defaults are already filled into `inputs`.
std::vector<Number> evaluate(const NumberProgram& program, std::span<const Input> inputs);

}  // namespace epifuse
