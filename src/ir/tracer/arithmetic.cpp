// Arithmetic, comparisons and logic.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <limits>

#include "ir/tracer/functions.h"
#include "ir/types.h"

namespace epifuse::tracer {
namespace {

// `alpha * other`, in the type of the sum. The default alpha must not promote `other`.
Term scaled(const Call& call, std::size_t other) {
  Builder& b = call.builder();
  const Term alpha = call.scalar(2);
  if (alpha.constant() == 1.0) return call.term(other);
  return b.operate(Operator::Multiply, {alpha, b.promoted(call.term(other), Op::Add, {call.term(0), call.term(1)})});
}

Value add(const Call& call) { return call.builder().apply(Op::Add, {call.term(0), scaled(call, 1)}); }
Value sub(const Call& call) { return call.builder().apply(Op::Sub, {call.term(0), scaled(call, 1)}); }
Value rsub(const Call& call) { return call.builder().apply(Op::Sub, {call.term(1), scaled(call, 0)}); }
Value square(const Call& call) { return call.builder().apply(Op::Pow, {call.term(0), 2}); }

Value divide(const Call& call) {
  if (!call.has(2)) return apply_to_arguments(Op::Div, call);
  return apply_to_arguments(call.choice(2, {"floor", "trunc"}) == 0 ? Op::FloorDivide : Op::TruncDivide, call);
}

Value clamp(const Call& call) {
  Builder& b = call.builder();
  if (!call.has(1) && !call.has(2)) b.fail(fmt::format("{}() needs 'min', 'max' or both", call.name()));
  const Term low_clamped = call.has(1) ? b.apply(Op::Maximum, {call.term(0), call.term(1)}) : call.term(0);
  return call.has(2) ? b.apply(Op::Minimum, {low_clamped, call.term(2)}) : low_clamped;
}

Value where_method(const Call& call) {
  return call.builder().apply(Op::Where, {call.term(1), call.term(0), call.term(2)});
}

// Unlike `where`, it keeps its input's type.
Value masked_fill(const Call& call) {
  Builder& b = call.builder();
  const Traced x = call.tensor(0);
  const Term value = call.term(2);
  if (!is_floating(x.dtype) && !std::isfinite(value.constant().value_or(0))) {
    b.fail(fmt::format("an {} tensor cannot be filled with infinity or NaN", name_of(x.dtype)),
           "Cast it with .float() first.");
  }
  const Traced filler =
      value.scalar() != nullptr ? b.fill(*value.scalar(), x.dtype, {}) : b.convert(*value.tensor(), x.dtype);
  Traced result = b.apply(Op::Where, {call.term(1), filler, x});
  result.eager = x.eager;
  return result;
}

// As in PyTorch, from the nearer end, so that weights of 0 and 1 give the ends exactly.
Value lerp(const Call& call) {
  Builder& b = call.builder();
  const Term weight = call.term(2);
  const Term near_start = b.operate(Operator::Less, {weight, 0.5});
  const Traced base = b.apply(Op::Where, {near_start, call.term(0), call.term(1)});
  const Traced part = b.apply(Op::Where, {near_start, weight, b.operate(Operator::Subtract, {weight, 1})});
  const Term end = b.promoted(call.term(1), Op::Sub, {call.term(0), call.term(1), weight});
  return b.apply(Op::Add, {base, b.apply(Op::Mul, {part, b.apply(Op::Sub, {end, call.term(0)})})});
}

Value multiply_add(const Call& call) {
  return call.builder().apply(Op::Add, {call.builder().apply(Op::Mul, {call.term(0), call.term(1)}), call.term(2)});
}

template <Op op>
Value add_scaled(const Call& call) {
  Builder& b = call.builder();
  const Term first = b.promoted(call.term(1), op, {call.term(0), call.term(1), call.term(2)});
  return b.apply(Op::Add, {call.term(0), b.apply(op, {b.apply(Op::Mul, {call.scalar(3), first}), call.term(2)})});
}

Value nan_to_num(const Call& call) {
  Builder& b = call.builder();
  constexpr double kLargest = std::numeric_limits<float>::max();
  const Traced x = call.tensor(0);
  if (!is_floating(x.dtype)) return b.copy(x);
  const Traced bound = b.apply(Op::Where, {b.apply(Op::Less, {0, x}), call.has(2) ? Term(call.scalar(2)) : kLargest,
                                           call.has(3) ? Term(call.scalar(3)) : -kLargest});
  const Traced bounded = b.apply(Op::Where, {b.apply(Op::IsInf, {x}), bound, x});
  return b.apply(Op::Where, {b.apply(Op::IsNan, {x}), call.has(1) ? Term(call.scalar(1)) : 0.0, bounded});
}

template <Op op>
Value swapped(const Call& call) {
  return call.builder().apply(op, {call.term(1), call.term(0)});
}

template <Op op>
Value logical(const Call& call) {
  std::vector<Term> operands;
  operands.reserve(info(op).arity);
  for (int slot = 0; slot < info(op).arity; ++slot)
    operands.emplace_back(call.builder().convert(call.tensor(slot), DType::Bool));
  return call.builder().apply(op, operands);
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"add", "input, other, *, alpha=1", add},
    {"sub subtract", "input, other, *, alpha=1", sub},
    {"rsub", "input, other, *, alpha=1", rsub},
    {"mul multiply", "input, other", primitive<Op::Mul>},
    {"div divide", "input, other, *, rounding_mode=None", divide},
    {"true_divide", "input, other", primitive<Op::Div>},
    {"floor_divide", "input, other", primitive<Op::FloorDivide>},
    {"remainder", "input, other", primitive<Op::Remainder>},
    {"pow", "input, exponent", primitive<Op::Pow>},
    {"neg negative", "input", primitive<Op::Neg>},
    {"abs absolute", "input", primitive<Op::Abs>},
    {"sign sgn", "input", primitive<Op::Sign>},
    {"square", "input", square},
    {"sqrt", "input", primitive<Op::Sqrt>},
    {"rsqrt", "input", primitive<Op::Rsqrt>},
    {"reciprocal", "input", primitive<Op::Reciprocal>},
    {"exp", "input", primitive<Op::Exp>},
    {"exp2", "input", primitive<Op::Exp2>},
    {"expm1", "input", primitive<Op::Expm1>},
    {"log", "input", primitive<Op::Log>},
    {"log2", "input", primitive<Op::Log2>},
    {"log1p", "input", primitive<Op::Log1p>},
    {"sin", "input", primitive<Op::Sin>},
    {"cos", "input", primitive<Op::Cos>},
    {"erf", "input", primitive<Op::Erf>},
    {"floor", "input", primitive<Op::Floor>},
    {"ceil", "input", primitive<Op::Ceil>},
    {"round", "input, *, decimals=0", round_to_decimals},
    {"trunc fix", "input", primitive<Op::Trunc>},
    {"maximum", "input, other", primitive<Op::Maximum>},
    {"minimum", "input, other", primitive<Op::Minimum>},
    {"clamp clip", "input, min=None, max=None", clamp},
    {"clamp_min", "input, min", primitive<Op::Maximum>},
    {"clamp_max", "input, max", primitive<Op::Minimum>},
    {"where", "condition, input|self, other", primitive<Op::Where>},
    {"Tensor.where", "input, condition, other", where_method},
    {"masked_fill", "input, mask, value", masked_fill},
    {"lerp", "input, end, weight", lerp},
    {"multiply_add", "x, y, z", multiply_add},
    {"addcmul", "input, tensor1, tensor2, *, value=1", add_scaled<Op::Mul>},
    {"addcdiv", "input, tensor1, tensor2, *, value=1", add_scaled<Op::Div>},
    {"nan_to_num", "input, nan=0.0, posinf=None, neginf=None", nan_to_num},
    {"isnan", "input", primitive<Op::IsNan>},
    {"isinf", "input", primitive<Op::IsInf>},
    {"isfinite", "input", primitive<Op::IsFinite>},
    {"eq", "input, other", primitive<Op::Equal>},
    {"ne not_equal", "input, other", primitive<Op::NotEqual>},
    {"lt less", "input, other", primitive<Op::Less>},
    {"le less_equal", "input, other", primitive<Op::LessEqual>},
    {"gt greater", "input, other", swapped<Op::Less>},
    {"ge greater_equal", "input, other", swapped<Op::LessEqual>},
    {"bitwise_and", "input, other", primitive<Op::And>},
    {"bitwise_or", "input, other", primitive<Op::Or>},
    {"bitwise_xor", "input, other", primitive<Op::Xor>},
    {"bitwise_not", "input", primitive<Op::Not>},
    {"bitwise_left_shift", "input, other", primitive<Op::ShiftLeft>},
    {"bitwise_right_shift", "input, other", primitive<Op::ShiftRight>},
    {"logical_and", "input, other", logical<Op::And>},
    {"logical_or", "input, other", logical<Op::Or>},
    {"logical_xor", "input, other", logical<Op::Xor>},
    {"logical_not", "input", logical<Op::Not>},
});

}  // namespace

Value apply_to_arguments(Op op, const Call& call) {
  std::vector<Term> operands;
  operands.reserve(info(op).arity);
  for (int slot = 0; slot < info(op).arity; ++slot) operands.push_back(call.term(slot));
  return call.builder().apply(op, operands);
}

Value round_to_decimals(const Call& call) {
  Builder& b = call.builder();
  const std::int64_t decimals = call.integer(1);
  if (decimals == 0) return b.apply(Op::Round, {call.term(0)});
  const double scale = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  const Traced whole = b.apply(Op::Round, {b.apply(decimals > 0 ? Op::Mul : Op::Div, {call.term(0), scale})});
  return b.apply(decimals > 0 ? Op::Div : Op::Mul, {whole, scale});
}

std::span<const FunctionRow> arithmetic_functions() { return kRows; }

}  // namespace epifuse::tracer
