// The op table: all that any stage knows of a pointwise op is in that op's row.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "epifuse/tensor.h"

namespace epifuse {

/// The primitives. Other functions of the language expand to these when a program is traced.
enum class Op : std::uint8_t {
  // clang-format off
  Add, Sub, Mul, Div, FloorDivide, TruncDivide, Remainder, Pow, Maximum, Minimum,
  Neg, Abs, Sign, Floor, Ceil, Round, Trunc,
  Sqrt, Rsqrt, Reciprocal, Exp, Exp2, Expm1, Log, Log2, Log1p, Sin, Cos, Erf,
  Tanh, Sigmoid, Silu, Gelu, GeluTanh, Softplus, Mish,
  SiluSlope, GeluSlope, GeluTanhSlope,
  Equal, NotEqual, Less, LessEqual, IsNan, IsInf, IsFinite,
  And, Or, Xor, Not, ShiftLeft, ShiftRight,
  Where, Ordinal,
  // clang-format on
};

/// How the operands are promoted, and what comes out.
enum class TypeRule : std::uint8_t {
  Promote,   ///< to their common type, which is the result's
  Floating,  ///< to float32, which is the result's
  Bitwise,   ///< as Promote, but floating operands are an error
  Compare,   ///< to their common type; the result is bool
  Select,    ///< a bool, and two operands as for Promote
  Order,     ///< to float32; the result is int32
};

using IntegerFunction = std::int64_t (*)(const std::int64_t* operands);

struct OpInfo {
  Op op;
  /// PyTorch's name for it, where it has one: "floor_divide".
  std::string_view name;
  int arity;
  TypeRule rule;
  /// The meaning on floating and on integer operands; null where the rule leaves none. Callers round or wrap the
  /// result.
  double (*on_floats)(const double* operands);
  IntegerFunction on_integers;
  /// A C++ expression over `{0}`, `{1}` and `{2}`, which are names or literals, in terms of kernels/math.cuh.
  std::string_view cuda;
  /// About how many issue slots one float32 evaluation takes, for the planner; at least 8 for each special function.
  int cost;
};

const OpInfo& info(Op op);
std::span<const OpInfo> all_ops();

/// The type of what `op` gives for operands that are promoted to `dtype`.
DType result_type(Op op, DType dtype);

/// The meaning of `op` on operands of `dtype`, which is bool or an integer type. Callers convert the result to its
/// type.
IntegerFunction on_integers(Op op, DType dtype);

}  // namespace epifuse
