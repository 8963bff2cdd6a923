#include "ir/ops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

namespace epifuse {
namespace {

using Floats = const double*;
using Int = std::int64_t;
using Ints = const Int*;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Integers wrap, so they are added and multiplied as unsigned.

std::uint64_t bits(Int x) { return static_cast<std::uint64_t>(x); }
Int add(Int a, Int b) { return static_cast<Int>(bits(a) + bits(b)); }
Int sub(Int a, Int b) { return static_cast<Int>(bits(a) - bits(b)); }
Int mul(Int a, Int b) { return static_cast<Int>(bits(a) * bits(b)); }

Int trunc_divide(Int a, Int b) {
  if (b == 0) return 0;
  return b == -1 ? sub(0, a) : a / b;
}

Int floor_divide(Int a, Int b) {
  const Int quotient = trunc_divide(a, b);
  const bool rounded_up = b != 0 && mul(quotient, b) != a && (a < 0) != (b < 0);
  return rounded_up ? quotient - 1 : quotient;
}

Int modulo(Int a, Int b) { return b == 0 ? 0 : sub(a, mul(floor_divide(a, b), b)); }

Int power(Int base, Int exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  Int result = 1;
  for (std::uint64_t rest = bits(exponent); rest != 0; rest >>= 1) {
    if ((rest & 1) != 0) result = mul(result, base);
    base = mul(base, base);
  }
  return result;
}

// As in PyTorch, a negative count shifts every bit out.

Int shift_left(Int x, Int count) { return bits(count) < 64 ? static_cast<Int>(bits(x) << count) : 0; }
Int shift_right(Int x, Int count) { return x >> std::min<std::uint64_t>(bits(count), 63); }

/// The remainder takes the divisor's sign.
double modulo(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// The floor of the true quotient, which the rounded one may have passed.
double floor_divide(double a, double b) {
  if (b == 0) return a / b;
  const double rest = std::fmod(a, b);
  const double whole = std::round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  return whole == 0 ? std::copysign(0.0, a / b) : whole;
}

double maximum(double a, double b) { return std::isunordered(a, b) ? kNaN : std::max(a, b); }
double minimum(double a, double b) { return std::isunordered(a, b) ? kNaN : std::min(a, b); }

template <class T>
T truth(bool holds) {
  return holds ? 1 : 0;
}

template <class T>
T sign(T x) {
  return truth<T>(x > 0) - truth<T>(x < 0);
}

// The activations have PyTorch's forms, so that they agree with it at the infinities too.

constexpr double kGeluCubic = 0.044715;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return x > 20 ? x : std::log1p(std::exp(x)); }
double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double normal_pdf(double x) { return kSqrtTwoOverPi / 2 * std::exp(-x * x / 2); }
/// The tanh form's stand-in for normal_cdf.
double tanh_cdf(double x) { return sigmoid(2 * kSqrtTwoOverPi * (x + kGeluCubic * x * x * x)); }
double tanh_pdf(double x) { return tanh_cdf(x) * tanh_cdf(-x) * 2 * kSqrtTwoOverPi * (1 + 3 * kGeluCubic * x * x); }

/// A float32's place in the order of them all. The two zeros share theirs, and NaN has the last.
double ordinal(double x) {
  if (std::isnan(x)) return std::numeric_limits<std::int32_t>::max();
  return std::copysign(std::bit_cast<std::int32_t>(static_cast<float>(std::abs(x))), x);
}

Int unchanged(Ints x) { return x[0]; }

using enum TypeRule;

// clang-format off
constexpr auto kOps = std::to_array<OpInfo>({
    {Op::Add, "add", 2, Promote, [](Floats x) { return x[0] + x[1]; },
     [](Ints x) { return add(x[0], x[1]); }, "add({0}, {1})", 1},
    {Op::Sub, "sub", 2, Promote, [](Floats x) { return x[0] - x[1]; },
     [](Ints x) { return sub(x[0], x[1]); }, "sub({0}, {1})", 1},
    {Op::Mul, "mul", 2, Promote, [](Floats x) { return x[0] * x[1]; },
     [](Ints x) { return mul(x[0], x[1]); }, "mul({0}, {1})", 1},
    {Op::Div, "div", 2, Floating, [](Floats x) { return x[0] / x[1]; }, nullptr, "divide({0}, {1})", 8},
    {Op::FloorDivide, "floor_divide", 2, Promote, [](Floats x) { return floor_divide(x[0], x[1]); },
     [](Ints x) { return floor_divide(x[0], x[1]); }, "floor_divide({0}, {1})", 25},
    {Op::TruncDivide, "trunc_divide", 2, Promote, [](Floats x) { return std::trunc(x[0] / x[1]); },
     [](Ints x) { return trunc_divide(x[0], x[1]); }, "trunc_divide({0}, {1})", 21},
    {Op::Remainder, "remainder", 2, Promote, [](Floats x) { return modulo(x[0], x[1]); },
     [](Ints x) { return modulo(x[0], x[1]); }, "remainder({0}, {1})", 40},
    {Op::Pow, "pow", 2, Promote, [](Floats x) { return std::pow(x[0], x[1]); },
     [](Ints x) { return power(x[0], x[1]); }, "pow({0}, {1})", 46},
    {Op::Maximum, "maximum", 2, Promote, [](Floats x) { return maximum(x[0], x[1]); },
     [](Ints x) { return std::max(x[0], x[1]); }, "maximum({0}, {1})", 1},
    {Op::Minimum, "minimum", 2, Promote, [](Floats x) { return minimum(x[0], x[1]); },
     [](Ints x) { return std::min(x[0], x[1]); }, "minimum({0}, {1})", 1},

    {Op::Neg, "neg", 1, Promote, [](Floats x) { return -x[0]; }, [](Ints x) { return sub(0, x[0]); }, "neg({0})", 0},
    {Op::Abs, "abs", 1, Promote, [](Floats x) { return std::abs(x[0]); },
     [](Ints x) { return mul(x[0], sign(x[0])); }, "abs({0})", 0},
    {Op::Sign, "sign", 1, Promote, [](Floats x) { return sign(x[0]); },
     [](Ints x) { return sign(x[0]); }, "sign({0})", 5},
    {Op::Floor, "floor", 1, Promote, [](Floats x) { return std::floor(x[0]); }, unchanged, "floor({0})", 8},
    {Op::Ceil, "ceil", 1, Promote, [](Floats x) { return std::ceil(x[0]); }, unchanged, "ceil({0})", 8},
    {Op::Round, "round", 1, Promote, [](Floats x) { return std::nearbyint(x[0]); }, unchanged, "round({0})", 8},
    {Op::Trunc, "trunc", 1, Promote, [](Floats x) { return std::trunc(x[0]); }, unchanged, "trunc({0})", 8},

    {Op::Sqrt, "sqrt", 1, Floating, [](Floats x) { return std::sqrt(x[0]); }, nullptr, "sqrt({0})", 8},
    {Op::Rsqrt, "rsqrt", 1, Floating, [](Floats x) { return 1 / std::sqrt(x[0]); }, nullptr, "rsqrt({0})", 8},
    {Op::Reciprocal, "reciprocal", 1, Floating, [](Floats x) { return 1 / x[0]; }, nullptr, "reciprocal({0})", 8},
    {Op::Exp, "exp", 1, Floating, [](Floats x) { return std::exp(x[0]); }, nullptr, "exp({0})", 8},
    {Op::Exp2, "exp2", 1, Floating, [](Floats x) { return std::exp2(x[0]); }, nullptr, "exp2({0})", 8},
    {Op::Expm1, "expm1", 1, Floating, [](Floats x) { return std::expm1(x[0]); }, nullptr, "expm1({0})", 8},
    {Op::Log, "log", 1, Floating, [](Floats x) { return std::log(x[0]); }, nullptr, "log({0})", 8},
    {Op::Log2, "log2", 1, Floating, [](Floats x) { return std::log2(x[0]); }, nullptr, "log2({0})", 8},
    {Op::Log1p, "log1p", 1, Floating, [](Floats x) { return std::log1p(x[0]); }, nullptr, "log1p({0})", 8},
    {Op::Sin, "sin", 1, Floating, [](Floats x) { return std::sin(x[0]); }, nullptr, "sin({0})", 8},
    {Op::Cos, "cos", 1, Floating, [](Floats x) { return std::cos(x[0]); }, nullptr, "cos({0})", 8},
    {Op::Erf, "erf", 1, Floating, [](Floats x) { return std::erf(x[0]); }, nullptr, "erf({0})", 8},

    {Op::Tanh, "tanh", 1, Floating, [](Floats x) { return std::tanh(x[0]); }, nullptr, "tanh({0})", 16},
    {Op::Sigmoid, "sigmoid", 1, Floating, [](Floats x) { return sigmoid(x[0]); }, nullptr, "sigmoid({0})", 16},
    {Op::Silu, "silu", 1, Floating, [](Floats x) { return x[0] * sigmoid(x[0]); }, nullptr, "silu({0})", 16},
    {Op::Gelu, "gelu", 1, Floating, [](Floats x) { return x[0] * normal_cdf(x[0]); }, nullptr, "gelu({0})", 9},
    {Op::GeluTanh, "gelu_tanh", 1, Floating, [](Floats x) { return x[0] * tanh_cdf(x[0]); }, nullptr,
     "gelu_tanh({0})", 16},
    {Op::Softplus, "softplus", 1, Floating, [](Floats x) { return softplus(x[0]); }, nullptr, "softplus({0})", 16},
    {Op::Mish, "mish", 1, Floating, [](Floats x) { return x[0] * std::tanh(softplus(x[0])); }, nullptr,
     "mish({0})", 16},

    {Op::SiluSlope, "silu_slope", 1, Floating, [](Floats x) { return sigmoid(x[0]) * (1 + x[0] * sigmoid(-x[0])); },
     nullptr, "silu_slope({0})", 16},
    {Op::GeluSlope, "gelu_slope", 1, Floating, [](Floats x) { return normal_cdf(x[0]) + x[0] * normal_pdf(x[0]); },
     nullptr, "gelu_slope({0})", 16},
    {Op::GeluTanhSlope, "gelu_tanh_slope", 1, Floating, [](Floats x) { return tanh_cdf(x[0]) + x[0] * tanh_pdf(x[0]); },
     nullptr, "gelu_tanh_slope({0})", 16},

    {Op::Equal, "eq", 2, Compare, [](Floats x) { return truth<double>(x[0] == x[1]); },
     [](Ints x) { return truth<Int>(x[0] == x[1]); }, "{0} == {1}", 1},
    {Op::NotEqual, "ne", 2, Compare, [](Floats x) { return truth<double>(x[0] != x[1]); },
     [](Ints x) { return truth<Int>(x[0] != x[1]); }, "{0} != {1}", 1},
    {Op::Less, "lt", 2, Compare, [](Floats x) { return truth<double>(x[0] < x[1]); },
     [](Ints x) { return truth<Int>(x[0] < x[1]); }, "{0} < {1}", 1},
    {Op::LessEqual, "le", 2, Compare, [](Floats x) { return truth<double>(x[0] <= x[1]); },
     [](Ints x) { return truth<Int>(x[0] <= x[1]); }, "{0} <= {1}", 1},
    {Op::IsNan, "isnan", 1, Compare, [](Floats x) { return truth<double>(std::isnan(x[0])); },
     [](Ints) { return Int{0}; }, "is_nan({0})", 1},
    {Op::IsInf, "isinf", 1, Compare, [](Floats x) { return truth<double>(std::isinf(x[0])); },
     [](Ints) { return Int{0}; }, "is_infinite({0})", 1},
    {Op::IsFinite, "isfinite", 1, Compare, [](Floats x) { return truth<double>(std::isfinite(x[0])); },
     [](Ints) { return Int{1}; }, "is_finite({0})", 1},

    {Op::And, "bitwise_and", 2, Bitwise, nullptr, [](Ints x) { return x[0] & x[1]; }, "{0} & {1}", 1},
    {Op::Or, "bitwise_or", 2, Bitwise, nullptr, [](Ints x) { return x[0] | x[1]; }, "{0} | {1}", 1},
    {Op::Xor, "bitwise_xor", 2, Bitwise, nullptr, [](Ints x) { return x[0] ^ x[1]; }, "{0} ^ {1}", 1},
    {Op::Not, "bitwise_not", 1, Bitwise, nullptr, [](Ints x) { return ~x[0]; }, "invert({0})", 1},
    {Op::ShiftLeft, "bitwise_left_shift", 2, Bitwise, nullptr, [](Ints x) { return shift_left(x[0], x[1]); },
     "left_shift({0}, {1})", 1},
    {Op::ShiftRight, "bitwise_right_shift", 2, Bitwise, nullptr, [](Ints x) { return shift_right(x[0], x[1]); },
     "right_shift({0}, {1})", 1},

    {Op::Where, "where", 3, Select, [](Floats x) { return x[0] != 0 ? x[1] : x[2]; },
     [](Ints x) { return x[0] != 0 ? x[1] : x[2]; }, "{0} ? {1} : {2}", 1},
    {Op::Ordinal, "ordinal", 1, Order, [](Floats x) { return ordinal(x[0]); }, nullptr, "ordinal({0})", 4},
});
// clang-format on

constexpr bool rows_follow_the_enum() {
  for (std::size_t row = 0; row < kOps.size(); ++row) {
    if (static_cast<std::size_t>(kOps[row].op) != row) return false;
  }
  return kOps.back().op == Op::Ordinal;
}
static_assert(rows_follow_the_enum());

}  // namespace

const OpInfo& info(Op op) { return kOps.at(static_cast<std::size_t>(op)); }

std::span<const OpInfo> all_ops() { return kOps; }

DType result_type(Op op, DType dtype) {
  const TypeRule rule = info(op).rule;
  return rule == Compare ? DType::Bool : rule == Order ? DType::Int32 : dtype;
}

IntegerFunction on_integers(Op op, DType dtype) {
  // A bool is true unless it is 0, which the bits of ~1 are not.
  if (op == Op::Not && dtype == DType::Bool) return [](Ints x) { return truth<Int>(x[0] == 0); };
  return info(op).on_integers;
}

}  // namespace epifuse
