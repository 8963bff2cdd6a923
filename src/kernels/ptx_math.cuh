// The PTX and the built-ins that compute. A host twin replaces this file, so math.cuh and convert.cuh are plain C++.
#ifndef EPIFUSE_PTX_MATH_CUH
#define EPIFUSE_PTX_MATH_CUH

#include "types.cuh"

namespace epifuse::device {

template <class To, class From>
EPIFUSE_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Exact operations. They are built-ins where there are any, so that the compiler folds them on constants.

EPIFUSE_DEVICE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
EPIFUSE_DEVICE float abs(float x) { return ::fabsf(x); }
EPIFUSE_DEVICE float floor(float x) { return ::floorf(x); }
EPIFUSE_DEVICE float ceil(float x) { return ::ceilf(x); }
EPIFUSE_DEVICE float trunc(float x) { return ::truncf(x); }
/// Ties go to the even neighbour.
EPIFUSE_DEVICE float round(float x) { return ::rintf(x); }
EPIFUSE_DEVICE float copy_sign(float size, float sign) { return ::copysignf(size, sign); }

/// Both keep a NaN.
EPIFUSE_DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
EPIFUSE_DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The special function unit, which takes 8 clocks for a warp and is good to about 2^-22: of the result, or of 1 for
// sines, and for logarithms near 1.

#define EPIFUSE_APPROXIMATION(name, instruction) \
  EPIFUSE_DEVICE float name(float x) {           \
    asm(instruction ".f32 %0, %0;" : "+f"(x));   \
    return x;                                    \
  }

// One instruction each: denormal arguments and results count as zero.
EPIFUSE_APPROXIMATION(ex2, "ex2.approx.ftz")
EPIFUSE_APPROXIMATION(lg2, "lg2.approx.ftz")
EPIFUSE_APPROXIMATION(rcp, "rcp.approx.ftz")
// For arguments from -pi to pi.
EPIFUSE_APPROXIMATION(sin_near_zero, "sin.approx.ftz")
EPIFUSE_APPROXIMATION(cos_near_zero, "cos.approx.ftz")
// Right for denormals too, by a few predicated instructions that scale them.
EPIFUSE_APPROXIMATION(log2, "lg2.approx")
EPIFUSE_APPROXIMATION(reciprocal, "rcp.approx")
EPIFUSE_APPROXIMATION(sqrt, "sqrt.approx")
EPIFUSE_APPROXIMATION(rsqrt, "rsqrt.approx")

#undef EPIFUSE_APPROXIMATION

// Conversions

/// Toward zero, and saturating. NaN gives 0.
EPIFUSE_DEVICE i32 truncate_to_i32(float x) { return __float2int_rz(x); }
/// Toward zero, and saturating. NaN gives the least i64.
EPIFUSE_DEVICE i64 truncate_to_i64(float x) { return __float2ll_rz(x); }

/// Whether round_pair and unpack_pair take e4m3 and e5m2.
#ifdef __CUDA_ARCH__
inline constexpr bool kConvertsFp8 = __CUDA_ARCH__ >= 890;
#else  // nvcc's pass for the host
inline constexpr bool kConvertsFp8 = true;
#endif

/// To nearest even, as f16 or bf16, or as fp8, which saturates.
template <class T>
EPIFUSE_DEVICE Packed<T, 2> round_pair(float first, float second) {
  if constexpr (sizeof(T) == 2) {
    u32 bits;
    if constexpr (kSame<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
    if constexpr (kSame<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
    return bit_cast<Packed<T, 2>>(bits);
  } else {
    u16 bits;
    if constexpr (kSame<T, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(first), "f"(second));
    if constexpr (kSame<T, e5m2>) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(first), "f"(second));
    return bit_cast<Packed<T, 2>>(bits);
  }
}

/// From f16 or fp8.
template <class T>
EPIFUSE_DEVICE Packed<float, 2> unpack_pair(Packed<T, 2> pair) {
  u32 halves;
  if constexpr (kSame<T, f16>) halves = bit_cast<u32>(pair);
  if constexpr (kSame<T, e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bit_cast<u16>(pair)));
  if constexpr (kSame<T, e5m2>) asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(bit_cast<u16>(pair)));
  Packed<float, 2> wide;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(wide.at[0]), "=f"(wide.at[1])
      : "r"(halves));
  return wide;
}

// Words of several narrow values

/// Byte i is the one that nibble i of `selector` names: 0 to 3 are `low`'s, and 4 to 7 `high`'s.
EPIFUSE_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

/// `word & mask ^ flip`. Left to itself, the compiler takes two instructions for two constants.
EPIFUSE_DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flip));
  return word;
}

/// On pairs of f16 or bf16, rounded once, and with denormals.
template <class T>
EPIFUSE_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (kSame<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if constexpr (kSame<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

}  // namespace epifuse::device

#endif
