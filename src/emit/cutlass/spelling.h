// How types, constants and ops are written in a CUTLASS source.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "emit/cutlass/epilogue.h"

namespace epifuse::evt {

/// In memory: "cutlass::half_t".
std::string_view element_type(DType dtype);
/// In an expression, for a compute type: "bool", "i8", "float".
std::string_view value_type(DType dtype);
/// Whether values of a compute type are too wide to pass between visitors as float.
bool is_wide(DType dtype);
std::string_view carried_type(DType dtype);

/// Exact, and of the carried type.
std::string literal(const Number& value, DType dtype);

/// A Pointwise or Cast value, over the names of its operands.
std::string expression(const Node& value, std::span<const std::string> operands);

/// The value that a reduction starts from.
std::string_view identity_of(Reduction reduction);

/// The functors that a kernel's visitors name, each defined once.
class Functors {
 public:
  /// For a Pointwise or Cast value. `operand` is its last operand's type.
  std::string of(const Node& value, DType operand);
  std::string of(Reduction reduction);

  [[nodiscard]] std::string declarations() const;
  [[nodiscard]] std::string definitions() const;

 private:
  std::map<std::string, std::string> definitions_;
};

}  // namespace epifuse::evt
