// Python's own functions, and those of `math`.
#include <fmt/format.h>

#include <array>

#include "ir/tracer/functions.h"
#include "lang/arithmetic.h"

namespace epifuse::tracer {
namespace {

Scalar as_float(const Call& call, std::size_t slot) {
  return call.builder().scalars().apply(Op::Mul, {call.scalar(slot), {1.0}});
}

template <Op op>
Value on_number(const Call& call) {
  return call.builder().scalars().apply(op, {call.scalar(0)});
}

// Python's meaning for a number, and PyTorch's for a tensor.
template <Op op>
Value on_either(const Call& call) {
  return call[0].as<Scalar>() != nullptr ? on_number<op>(call) : apply_to_arguments(op, call);
}

Value round(const Call& call) {
  if (call[0].as<Scalar>() != nullptr && call.integer(1) == 0) return on_number<Op::Round>(call);
  return round_to_decimals(call);
}

Value to_float(const Call& call) {
  if (const auto* text = call[0].as<std::string_view>()) return Scalar{read_float(*text)};
  return as_float(call, 0);
}

Value to_bool(const Call& call) { return call.builder().scalars().apply(Op::NotEqual, {call.scalar(0), {false}}); }
Value power(const Call& call) { return call.builder().operate(Operator::Power, {call.term(0), call.term(1)}); }
Value float_power(const Call& call) {
  return call.builder().scalars().apply(Op::Pow, {as_float(call, 0), as_float(call, 1)});
}
Value float_abs(const Call& call) { return call.builder().scalars().apply(Op::Abs, {as_float(call, 0)}); }

Value logarithm(const Call& call) {
  Scalars& scalars = call.builder().scalars();
  const Scalar natural = scalars.apply(Op::Log, {call.scalar(0)});
  return call.has(1) ? scalars.apply(Op::Div, {natural, scalars.apply(Op::Log, {call.scalar(1)})}) : natural;
}

Value length(const Call& call) {
  if (const auto* tuple = call[0].as<Tuple>()) return Scalar{std::int64_t{std::ssize(*tuple->items)}};
  const auto* tensor = call[0].as<Traced>();
  if (tensor == nullptr || tensor->shape.empty()) call.refuse(0, "a tuple, or a tensor with dims");
  return call.builder().scalars().size(*tensor, 0);
}

template <Tuple::Kind kind>
Value sequence(const Call& call) {
  if (call[0].as<Tuple>() == nullptr) call.refuse(0, "a tuple or a list");
  return call.builder().tuple(*call[0].as<Tuple>()->items, kind);
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"builtins.float", "x", to_float},
    {"builtins.int math.trunc", "x", on_number<Op::Trunc>},
    {"builtins.bool", "x", to_bool},
    {"builtins.abs", "input", on_either<Op::Abs>},
    {"builtins.round", "input, *, decimals=0", round},
    {"builtins.pow", "input, exponent", power},
    {"builtins.len", "x", length},
    {"builtins.tuple", "x", sequence<Tuple::Kind::Plain>},
    {"builtins.list", "x", sequence<Tuple::Kind::List>},
    {"math.pow", "x, y", float_power},
    {"math.fabs", "x", float_abs},
    {"math.floor", "x", on_number<Op::Floor>},
    {"math.ceil", "x", on_number<Op::Ceil>},
    {"math.sqrt", "x", on_number<Op::Sqrt>},
    {"math.exp", "x", on_number<Op::Exp>},
    {"math.exp2", "x", on_number<Op::Exp2>},
    {"math.expm1", "x", on_number<Op::Expm1>},
    {"math.log", "x, base=None", logarithm},
    {"math.log2", "x", on_number<Op::Log2>},
    {"math.log1p", "x", on_number<Op::Log1p>},
    {"math.sin", "x", on_number<Op::Sin>},
    {"math.cos", "x", on_number<Op::Cos>},
    {"math.tanh", "x", on_number<Op::Tanh>},
    {"math.erf", "x", on_number<Op::Erf>},
    {"math.isnan", "x", on_number<Op::IsNan>},
    {"math.isinf", "x", on_number<Op::IsInf>},
    {"math.isfinite", "x", on_number<Op::IsFinite>},
});

}  // namespace

std::span<const FunctionRow> number_functions() { return kRows; }

}  // namespace epifuse::tracer
