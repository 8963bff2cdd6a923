// Arithmetic on Python numbers that come from arguments or shapes. It runs on the host, in Python's precision, on each
// call, so that neither a new value nor a new size changes a kernel's text.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/ops.h"

namespace epifuse {

/// The product's sizes, as bits. All batch dims count as one.
enum Extent : std::uint8_t { kExtentM = 1, kExtentN = 2, kExtentBatch = 4, kExtentK = 8 };

struct NumberStep {
  enum class Kind : std::uint8_t {
    Known,     ///< `value`: a literal, or a size at the traced shapes
    Argument,  ///< the number `Problem::inputs[input]`
    Apply,     ///< `op` on earlier steps
  };

  Kind kind = Kind::Known;
  Number value;
  int input = 0;
  Op op = Op::Add;
  std::vector<int> operands;
  /// For a size, the Extents that its dim runs along, or 0 if that cannot be told.
  std::optional<unsigned> extents;
};

struct NumberProgram {
  std::vector<NumberStep> steps;
  /// Inputs whose values shaped the graph (a size, a dim), with those values. Other values need another trace.
  std::vector<std::pair<int, Number>> pinned;
};

/// `op` with Python's meaning: Div is `/`, Trunc is `int()`, and Floor, Ceil and Round give integers too. Throws an
/// ArithmeticError where Python would raise, and for an integer beyond int64.
Number apply_to_numbers(Op op, std::span<const Number> operands);

/// A key among numbers of one type. Unlike `==`, it tells the two zeros apart and matches a NaN with itself.
std::uint64_t bits_of(const Number& number);

/// The value of every step. Defaults are already filled into `inputs`. Throws an OperandError where Python would raise.
std::vector<Number> evaluate(const NumberProgram& program, std::span<const Input> inputs);

}  // namespace epifuse
