// The functions that the op table prints, with PyTorch's meaning. On any float32 each is within 1e-5 relative or 1e-6
// absolute of float64. Operands have one type; a template serves bool and the integers, and an overload serves float.
#ifndef EPIFUSE_MATH_CUH
#define EPIFUSE_MATH_CUH

#include "convert.cuh"
#include "ptx_math.cuh"

namespace epifuse::device {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2 = 0.693147181F;

/// c0 + c1 x + c2 x^2 and so on.
template <class... Rest>
EPIFUSE_DEVICE float polynomial(float x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0;
  } else {
    return fma(polynomial(x, rest...), x, c0);
  }
}

/// Both values are computed first, which `?:` would turn into a branch.
template <class T>
EPIFUSE_DEVICE T select(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}

// Arithmetic

/// The value in a type whose overflow is defined.
template <class T>
EPIFUSE_DEVICE auto wrapping(T x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return static_cast<u64>(x);
  } else {
    return static_cast<u32>(x);
  }
}

// clang-format off
template <class T> EPIFUSE_DEVICE T add(T a, T b) { return static_cast<T>(wrapping(a) + wrapping(b)); }
template <class T> EPIFUSE_DEVICE T sub(T a, T b) { return static_cast<T>(wrapping(a) - wrapping(b)); }
template <class T> EPIFUSE_DEVICE T mul(T a, T b) { return static_cast<T>(wrapping(a) * wrapping(b)); }
template <class T> EPIFUSE_DEVICE T neg(T x) { return static_cast<T>(-wrapping(x)); }
template <class T> EPIFUSE_DEVICE T invert(T x) { return static_cast<T>(kSame<T, bool> ? x == 0 : ~wrapping(x)); }
template <class T> EPIFUSE_DEVICE T maximum(T a, T b) { return a < b ? b : a; }
template <class T> EPIFUSE_DEVICE T minimum(T a, T b) { return b < a ? b : a; }
template <class T> EPIFUSE_DEVICE bool is_negative(T x) { return x < T{}; }
template <> EPIFUSE_DEVICE bool is_negative(u8) { return false; }
template <class T> EPIFUSE_DEVICE bool shifts_out(T count) { return static_cast<u64>(count) >= 8 * sizeof(T); }
template <class T> EPIFUSE_DEVICE T left_shift(T x, T count) { return shifts_out(count) ? T{} : static_cast<T>(wrapping(x) << count); }
template <class T> EPIFUSE_DEVICE T right_shift(T x, T count) { return static_cast<T>(shifts_out(count) ? -int{is_negative(x)} : x >> count); }
template <class T> EPIFUSE_DEVICE T abs(T x) { return is_negative(x) ? neg(x) : x; }
template <class T> EPIFUSE_DEVICE T sign(T x) { return T{} < x ? T(1) : is_negative(x) ? T(-1) : T{}; }
template <class T> EPIFUSE_DEVICE T floor(T x) { return x; }
template <class T> EPIFUSE_DEVICE T ceil(T x) { return x; }
template <class T> EPIFUSE_DEVICE T round(T x) { return x; }
template <class T> EPIFUSE_DEVICE T trunc(T x) { return x; }
template <class T> EPIFUSE_DEVICE bool is_nan(T x) { return kSame<T, float> && !(abs(x) <= kInfinity); }
template <class T> EPIFUSE_DEVICE bool is_infinite(T x) { return kSame<T, float> && abs(x) == kInfinity; }
template <class T> EPIFUSE_DEVICE bool is_finite(T x) { return !kSame<T, float> || abs(x) < kInfinity; }
// clang-format on

/// A float's place in the order of them all. The two zeros share theirs, and NaN has the last.
EPIFUSE_DEVICE i32 ordinal(float x) {
  const i32 size = bit_cast<i32>(x) & 0x7FFFFFFF;
  return select(is_nan(x), 0x7FFFFFFF, select(x < 0, -size, size));
}

// Division

/// Exact when the quotient is a float32 and `a` is not below 2^-100. All that depends on `b` alone comes first, so the
/// compiler does it once for a shared divisor.
EPIFUSE_DEVICE float divide(float a, float b) {
  const float scale = abs(b) < 0x1p-64F ? 0x1p64F : abs(b) > 0x1p126F ? 0.25F : 1;  // Keeps the inverse normal.
  const float divisor = b * scale;
  const float inverse = rcp(divisor);

  const float dividend = a * scale;
  const float rough = dividend * inverse;
  const float refined = fma(fma(-rough, divisor, dividend), inverse, rough);
  return abs(refined) > 0 ? refined : rough;  // Refining spoils infinities and the sign of zero.
}

/// Whether a remainder has to move by one divisor to get the divisor's sign.
template <class T>
EPIFUSE_DEVICE bool opposes(T rest, T divisor) {
  return (is_negative(divisor) & (T{} < rest)) | ((T{} < divisor) & is_negative(rest));
}

template <class T>
EPIFUSE_DEVICE T trunc_divide(T a, T b) {
  const bool is_special = (b == 0) | (is_negative(b) & (b == T(-1)));
  const T divisor = is_special ? T(1) : b;
  // A narrow division would be a call, and float32 does it exactly.
  const T quotient = sizeof(T) < 4 ? static_cast<T>(truncate_to_i32(divide(a, divisor))) : static_cast<T>(a / divisor);
  return select(is_special, mul(a, b), quotient);
}

template <class T>
EPIFUSE_DEVICE T floor_divide(T a, T b) {
  const T quotient = trunc_divide(a, b);
  return sub(quotient, static_cast<T>(opposes(sub(a, mul(quotient, b)), b)));
}

template <class T>
EPIFUSE_DEVICE T remainder(T a, T b) {
  return select(b == 0, b, sub(a, mul(floor_divide(a, b), b)));
}

/// The floor of the true quotient, which the rounded one may have passed.
EPIFUSE_DEVICE float floor_of_quotient(float a, float b) {
  const float whole = floor(divide(a, b));
  const float rest = whole == 0 ? a : fma(-whole, b, a);
  return opposes(rest, b) ? whole - 1 : whole;
}

EPIFUSE_DEVICE float floor_divide(float a, float b) {
  return select(is_infinite(a) & (b != 0), kNaN, floor_of_quotient(a, b));
}

EPIFUSE_DEVICE float trunc_divide(float a, float b) {
  return copy_sign(floor_of_quotient(abs(a), abs(b)), copy_sign(1, a) * b);
}

/// Exact, since a round takes off a whole multiple of `b`. One round is enough for a quotient below 2^23.
EPIFUSE_DEVICE float remainder(float a, float b) {
  float rest = is_nan(b) ? b : a;
  while (abs(rest) >= abs(b)) {
    float step = b;
    step *= abs(rest) > abs(step) * 0x1p100F ? 0x1p100F : 1;  // Twice, so that the quotient is finite.
    step *= abs(rest) > abs(step) * 0x1p100F ? 0x1p100F : 1;
    rest = fma(-trunc(divide(rest, step)), step, rest);
  }
  return opposes(rest, b) ? rest + b : rest;
}

// Exponentials and logarithms

EPIFUSE_DEVICE float exp(float x) { return ex2(x * kLog2E); }
EPIFUSE_DEVICE float log(float x) { return log2(x) * kLn2; }

/// Denormal results are kept, and are exact for a whole `x`: an MX format's least scale is 2^-127.
EPIFUSE_DEVICE float exp2(float x) {
  const bool is_tiny = x < -126;
  const float power = ex2(select(is_tiny, x + 64, x));
  return select(is_tiny, power * 0x1p-64F, power);
}

// Near zero these two take their series, as callers choose them for their relative accuracy there.
EPIFUSE_DEVICE float expm1(float x) {
  return select(abs(x) < 0x1p-5F, x * polynomial(x, 1.0F, 0.5F, 1.0F / 6), exp(x) - 1);
}

EPIFUSE_DEVICE float log1p(float x) {
  return select(abs(x) < 0x1p-5F, x * polynomial(x, 1.0F, -0.5F, 1.0F / 3), lg2(1 + x) * kLn2);
}

/// The loop unrolls for a constant exponent.
template <class T>
EPIFUSE_DEVICE T pow(T base, T exponent) {
  const bool is_fraction = is_negative(exponent) && abs(base) != 1;
  T result = is_fraction ? 0 : 1;
  for (auto rest = wrapping(exponent); rest != 0; rest >>= 1) {
    result = (rest & 1) != 0 ? mul(result, base) : result;
    base = mul(base, base);
  }
  return result;
}

/// y log2(x), for x of zero or more. An error in it grows 128-fold in a power, which is too much for lg2.
EPIFUSE_DEVICE float scaled_log2(float x, float y) {
  // x = 2^exponent (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const bool is_denormal = x < 0x1p-126F;
  const i32 bits = bit_cast<i32>(is_denormal ? x * 0x1p24F : x);
  const i32 binades = sub(bits, 0x3F3504F3) & ~0x7FFFFF;
  const float f = bit_cast<float>(sub(bits, binades)) - 1;
  const float exponent = fma(static_cast<float>(binades), 0x1p-23F, is_denormal ? -24.0F : 0.0F);

  const float head = fma(f, kLog2E, exponent);
  const float tail = fma(f,
                         polynomial(f, 1.92596e-8F, -0.72134733F, 0.48089823F, -0.3606966F, 0.28856748F, -0.23961836F,
                                    0.20460033F, -0.19105624F, 0.18617283F, -0.109959744F),
                         fma(f, kLog2E, exponent - head));
  const float finite_y = maximum(minimum(y, 0x1p64F), -0x1p64F);
  return select((x > 0) & (x < kInfinity), fma(finite_y, head, finite_y * tail), y * (x == 0 ? -kInfinity : x));
}

EPIFUSE_DEVICE float pow(float x, float y) {
  const float size = ex2(scaled_log2(abs(x), y));
  const bool is_whole = trunc(y) == y;
  const bool is_odd = is_whole & (trunc(y * 0.5F) != y * 0.5F);
  const bool is_complex = !is_whole & (x < 0) & is_finite(x);
  const float power = is_odd ? copy_sign(size, x) : is_complex ? kNaN : size;
  return select((x == 1) | (y == 0), 1.0F, power);
}

// Trigonometry

/// x less the nearest whole number of turns, with 2 pi in two parts (Cody and Waite).
EPIFUSE_DEVICE float within_half_a_turn(float x) {
  constexpr float kRounder = 0x1.8p23F;
  const float turns = fma(x, 0.159154943F, kRounder) - kRounder;
  return fma(turns, 1.74845560e-7F, fma(turns, -6.28318548F, x));
}

EPIFUSE_DEVICE float sin(float x) { return sin_near_zero(within_half_a_turn(x)); }
EPIFUSE_DEVICE float cos(float x) { return cos_near_zero(within_half_a_turn(x)); }

// The error function. Each polynomial is a minimax fit to the base-2 logarithm of the tail, weighted by the error
// allowed. Its leading coefficient is negative, so the tail goes on falling to zero with no clamp.

EPIFUSE_DEVICE float erf(float x) {
  const float t = abs(x);
  return copy_sign(1 - ex2(t * polynomial(t, -1.6279081F, -0.9183768F, -0.14893635F, 0.029796826F, -0.0029959932F)), x);
}

EPIFUSE_DEVICE float normal_cdf(float x) {
  const float tail =
      ex2(polynomial(abs(x), -1.0F, -1.1510205F, -0.4595299F, -0.052212298F, 0.007224519F, -0.00049159984F));
  return x < 0 ? tail : 1 - tail;
}

// Activations, and their derivatives

/// 1 / (1 + 2^x).
EPIFUSE_DEVICE float falling_logistic(float x) { return rcp(1 + ex2(x)); }

EPIFUSE_DEVICE float sigmoid(float x) { return falling_logistic(x * -kLog2E); }

/// Near zero the subtraction would leave few digits.
EPIFUSE_DEVICE float tanh(float x) { return select(abs(x) < 0.01F, x, fma(falling_logistic(x * (2 * kLog2E)), -2, 1)); }

EPIFUSE_DEVICE float silu(float x) { return x * sigmoid(x); }

EPIFUSE_DEVICE float silu_slope(float x) {
  const float s = sigmoid(x);
  return fma(x, fma(-s, s, s), s);
}

EPIFUSE_DEVICE float gelu(float x) { return x * normal_cdf(x); }

EPIFUSE_DEVICE float gelu_slope(float x) {
  const float density = ex2(fma(x * x, -kLog2E / 2, -1.32574806F));
  return fma(x, density, normal_cdf(x));
}

/// (1 + tanh(u)) / 2 as sigmoid(2u), which keeps the negative tail accurate.
EPIFUSE_DEVICE float tanh_cdf(float x) { return falling_logistic(x * fma(x * x, -0.10294324F, -2.3022082F)); }

EPIFUSE_DEVICE float gelu_tanh(float x) { return x * tanh_cdf(x); }

EPIFUSE_DEVICE float gelu_tanh_slope(float x) {
  const float s = tanh_cdf(x);
  const float inner_slope = fma(minimum(x * x, 1e4F), 0.21406445F, 1.5957691F);  // Finite, for s (1 - s) to cancel.
  return fma(x * fma(-s, s, s), inner_slope, s);
}

EPIFUSE_DEVICE float softplus(float x) { return select(x > 20, x, log1p(exp(x))); }

/// tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2).
EPIFUSE_DEVICE float mish(float x) {
  const float e = exp(minimum(x, 20.0F));
  const float n = e * (e + 2);
  return x * minimum(n * rcp(n + 2), 1.0F);
}

}  // namespace epifuse::device

#endif
