// The host twin of kernels/ptx_math.cuh, whose guard it takes. The approximate instructions flush as the real ones do,
// and err by about as much as PTX allows, up or down by turns. It includes no standard header, to compile quickly.
#ifndef EPIFUSE_PTX_MATH_CUH
#define EPIFUSE_PTX_MATH_CUH

#include "kernels/types.cuh"

namespace epifuse::device {

template <class To, class From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float floor(float x) { return __builtin_floorf(x); }
inline float ceil(float x) { return __builtin_ceilf(x); }
inline float trunc(float x) { return __builtin_truncf(x); }
inline float round(float x) { return __builtin_rintf(x); }
inline float copy_sign(float size, float sign) { return __builtin_copysignf(size, sign); }

inline float maximum(float a, float b) { return __builtin_isunordered(a, b) ? a + b : __builtin_fmaxf(a, b); }
inline float minimum(float a, float b) { return __builtin_isunordered(a, b) ? a + b : __builtin_fminf(a, b); }

namespace approximation {

inline float flush(float x) { return abs(x) < 0x1p-126F ? copy_sign(0, x) : x; }

/// Rounding adds 2^-24 to `relative`. Zero, the infinities and the powers of two come out exact, as on the hardware.
inline float stray(double exact, double relative, double absolute = 0) {
  const u64 bits = bit_cast<u64>(exact);
  if (bits << 12 == 0) return static_cast<float>(exact);
  const double error = __builtin_fmax(__builtin_fabs(exact) * relative, absolute);
  return static_cast<float>(__builtin_parityll(bits) != 0 ? exact + error : exact - error);
}

inline float sine(double exact) { return maximum(minimum(stray(exact, 0, 4.2e-7), 1), -1); }

}  // namespace approximation

inline float log2(float x) { return approximation::stray(__builtin_log2(x), 0x3p-24, x > 0.5F && x < 2 ? 0x1p-22 : 0); }
inline float reciprocal(float x) { return approximation::stray(1.0 / x, 0x1p-24); }
inline float sqrt(float x) { return approximation::stray(__builtin_sqrt(x), 0x1p-24); }
inline float rsqrt(float x) { return approximation::stray(1 / __builtin_sqrt(x), 0x1.3p-24); }

inline float ex2(float x) { return approximation::flush(approximation::stray(__builtin_exp2(x), 0x3p-24)); }
inline float lg2(float x) { return log2(approximation::flush(x)); }
inline float rcp(float x) { return approximation::flush(reciprocal(approximation::flush(x))); }
inline float sin_near_zero(float x) { return approximation::sine(__builtin_sin(approximation::flush(x))); }
inline float cos_near_zero(float x) { return approximation::sine(__builtin_cos(x)); }

inline i64 truncate_to_i64(float x) {
  constexpr i64 kMost = 0x7FFFFFFFFFFFFFFF;
  if (x >= 0x1p63F) return kMost;
  return x > -0x1p63F ? static_cast<i64>(x) : -kMost - 1;
}

inline i32 truncate_to_i32(float x) {
  if (__builtin_isnan(x)) return 0;
  return x >= 0x1p31F ? 0x7FFFFFFF : static_cast<i32>(maximum(x, -0x1p31F));
}

/// So that the twin runs the software forms. The instructions that replace them need a GPU.
inline constexpr bool kConvertsFp8 = false;

inline u16 round_to_bits(float x, bf16 /*type*/) {
  const u32 bits = bit_cast<u32>(x);
  return __builtin_isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline u16 round_to_bits(float x, f16 /*type*/) {
  if (__builtin_isnan(x)) return 0x7FFF;
  const float size = minimum(abs(x), 0x1p16F);
  const int exponent = __builtin_ilogbf(maximum(size, 0x1p-14F));
  const int steps = static_cast<int>(round(__builtin_ldexpf(size, 10 - exponent)));
  return (bit_cast<u32>(x) >> 16 & 0x8000) | (((exponent + 14) << 10) + steps);
}

template <class T>
Packed<T, 2> round_pair(float first, float second) {
  return {{{round_to_bits(first, T{})}, {round_to_bits(second, T{})}}};
}

inline float value_of(f16 x) {
  const u32 moved = (x.bits & 0x8000U) << 16 | (x.bits & 0x7FFFU) << 13;
  return (x.bits & 0x7C00) == 0x7C00 ? bit_cast<float>(moved | 0x7F800000) : bit_cast<float>(moved) * 0x1p112F;
}

template <class T>
Packed<float, 2> unpack_pair(Packed<T, 2> pair) {
  return {{value_of(pair.at[0]), value_of(pair.at[1])}};
}

inline float value_of(bf16 x) { return bit_cast<float>(u32{x.bits} << 16); }

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64{high} << 32 | low;
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}

inline u32 mask_and_flip(u32 word, u32 mask, u32 flip) { return (word & mask) ^ flip; }

/// It rounds to float32 first, which matters only beside a tie.
template <class T>
u32 fma_pair(u32 a, u32 b, u32 c) {
  const auto half = [&](int i) {
    const auto value = [&](u32 pair) { return value_of(bit_cast<Packed<T, 2>>(pair).at[i]); };
    return fma(value(a), value(b), value(c));
  };
  return bit_cast<u32>(round_pair<T>(half(0), half(1)));
}

}  // namespace epifuse::device

#endif
