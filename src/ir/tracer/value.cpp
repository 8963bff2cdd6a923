#include "ir/tracer/value.h"

#include <fmt/format.h>

#include "lang/arithmetic.h"
#include "lang/unicode.h"

namespace epifuse::tracer {

std::optional<double> Term::constant() const {
  const Scalar* number = scalar();
  return number != nullptr && !number->step ? std::optional(as_double(number->value)) : std::nullopt;
}

DType Term::dtype() const {
  if (const Traced* traced = tensor()) return traced->dtype;
  if (is_float(scalar()->value)) return DType::Float32;
  return std::holds_alternative<bool>(scalar()->value) ? DType::Bool : DType::Int64;
}

Value::Value(const Term& term)
    : variant(term.tensor() != nullptr ? variant(*term.tensor()) : variant(*term.scalar())) {}

std::string describe(const Value& value) {
  if (value.as<None>() != nullptr) return "None";
  if (value.as<Ellipsis>() != nullptr) return "'...'";
  if (value.as<Traced>() != nullptr) return "a tensor";
  if (const auto* text = value.as<std::string_view>()) return "the string " + in_quotes(*text);
  if (const auto* symbol = value.as<Symbol>()) return in_quotes(symbol->path);
  if (const auto* tuple = value.as<Tuple>()) {
    if (tuple->kind == Tuple::Kind::Extrema) return "a pair of values and indices (take .values or .indices)";
    return tuple->kind == Tuple::Kind::Slice ? "a slice" : fmt::format("a tuple of {}", tuple->items->size());
  }
  const Number& number = std::get<Scalar>(value).value;
  if (const bool* flag = std::get_if<bool>(&number)) return *flag ? "True" : "False";
  return is_float(number) ? fmt::format("the float {}", as_double(number))
                          : fmt::format("the integer {}", as_integer(number));
}

}  // namespace epifuse::tracer
