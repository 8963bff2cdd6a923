// Python's numbers, with int64 for its unbounded integers: their literals, operators and functions.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>

#include "epifuse/tensor.h"
#include "lang/syntax.h"

namespace epifuse {

/// What Python would raise, or an integer beyond int64. Callers add where it happened.
class ArithmeticError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

double as_double(const Number& number);
/// Of a bool or an integer.
std::int64_t as_integer(const Number& number);
bool is_float(const Number& number);

/// The value of a literal, which may have a minus sign before it.
Number read_literal(std::string_view text);
/// `float(text)`.
double read_float(std::string_view text);
/// The value of a dotted name such as "math.pi".
std::optional<Number> find_constant(std::string_view path);

Number operate(Operator op, std::span<const Number> operands);
/// Calls a function such as "math.sqrt" or "int". Gives nothing if none has that name and that many arguments.
std::optional<Number> call_on_numbers(std::string_view path, std::span<const Number> arguments);

}  // namespace epifuse
