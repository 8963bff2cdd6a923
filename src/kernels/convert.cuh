// The language's casts. Floats round to nearest even, by way of float32. Casts to fp8 and from float to integer
// saturate; NaN stays NaN, or becomes the integer 0. Integers wrap. Only zero is false.
#ifndef EPIFUSE_CONVERT_CUH
#define EPIFUSE_CONVERT_CUH

#include "ptx_math.cuh"
#include "types.cuh"

namespace epifuse::device {

inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7F800000);
inline constexpr float kNaN = __builtin_bit_cast(float, 0x7FFFFFFF);

template <class T>
inline constexpr bool kIsFp8 = kSame<T, e4m3> || kSame<T, e5m2>;
template <class T>
inline constexpr bool kIsNarrowFloat = kSame<T, f16> || kSame<T, bf16> || kIsFp8<T>;

/// The fp8 formats in software. Scaled by kRebias, an fp8 has the exponent field of a float32, denormals included.
template <class T>
struct Fp8 {
  static constexpr bool kE4 = kSame<T, e4m3>;
  static constexpr int kDroppedBits = kE4 ? 20 : 21;
  static constexpr float kLargest = kE4 ? 448.0F : 57344.0F;
  static constexpr float kLeastNormal = kE4 ? 0x1p-6F : 0x1p-14F;
  static constexpr float kRebias = kE4 ? 0x1p-120F : 0x1p-112F;

  EPIFUSE_DEVICE static T round(float x) {
    const float size = minimum(abs(x), kLargest);
    // Adding a number whose last place is the fp8's does the rounding.
    const float binade = bit_cast<float>(bit_cast<u32>(maximum(size, kLeastNormal)) & 0x7F800000);
    const float shift = binade * (1 << kDroppedBits);
    const u32 code = x == x ? bit_cast<u32>((size + shift - shift) * kRebias) >> kDroppedBits : 0x7F;
    return {static_cast<u8>(code | (bit_cast<u32>(x) >> 24 & 0x80))};
  }

  EPIFUSE_DEVICE static float widen(T x) {
    if constexpr (!kE4) return unpack_pair(bit_cast<Packed<f16, 2>>(u32{x.bits} << 8)).at[0];
    const u32 code = x.bits & 0x7F;
    const float scaled = bit_cast<float>(code << kDroppedBits | (x.bits & 0x80U) << 24);
    return code == 0x7F ? kNaN : scaled * (1 / kRebias);
  }
};

/// The value in its compute type, which is float for every floating type.
template <class T>
EPIFUSE_DEVICE auto widen(T x) {
  if constexpr (kSame<T, bf16>) {
    return bit_cast<float>(u32{x.bits} << 16);
  } else if constexpr (kIsFp8<T> && !kConvertsFp8) {
    return Fp8<T>::widen(x);
  } else if constexpr (kIsNarrowFloat<T>) {
    return unpack_pair(Packed<T, 2>{{x, {}}}).at[0];
  } else if constexpr (kSame<T, double>) {
    return static_cast<float>(x);
  } else {
    return x;
  }
}

template <class T>
EPIFUSE_DEVICE auto widen_pair(Packed<T, 2> pair) {
  if constexpr (kSame<T, bf16>) {
    const u32 bits = bit_cast<u32>(pair);
    return Packed<float, 2>{{bit_cast<float>(bits << 16), bit_cast<float>(bits & 0xFFFF0000)}};
  } else if constexpr (kSame<T, f16> || (kIsFp8<T> && kConvertsFp8)) {
    return unpack_pair(pair);
  } else {
    return Packed<decltype(widen(pair.at[0])), 2>{{widen(pair.at[0]), widen(pair.at[1])}};
  }
}

template <class Integer>
EPIFUSE_DEVICE Integer saturate(float x) {
  if constexpr (kSame<Integer, i64>) {
    return x == x ? truncate_to_i64(x) : 0;
  } else {
    constexpr i32 kMost = kSame<Integer, u8> ? 255 : 0x7FFFFFFF >> (32 - 8 * sizeof(Integer));
    constexpr i32 kLeast = kSame<Integer, u8> ? 0 : -kMost - 1;
    const i32 whole = truncate_to_i32(x);
    return static_cast<Integer>(whole < kLeast ? kLeast : whole > kMost ? kMost : whole);
  }
}

template <class To, class From>
EPIFUSE_DEVICE To convert(From from) {
  const auto x = widen(from);
  if constexpr (kSame<To, From> && !kIsFp8<To>) {
    return from;
  } else if constexpr (kIsFp8<To> && !kConvertsFp8) {
    return Fp8<To>::round(static_cast<float>(x));
  } else if constexpr (kIsNarrowFloat<To>) {
    return round_pair<To>(static_cast<float>(x), 0).at[0];  // Rounding one alone would take the special function unit.
  } else if constexpr (kSame<To, bool>) {
    return x != 0;
  } else if constexpr (kSame<decltype(x), const float> && !kSame<To, float> && !kSame<To, double>) {
    return saturate<To>(x);
  } else {
    return static_cast<To>(x);
  }
}

/// A cast, back in the compute type. A bfloat16 that is rounded into a word's high half is its own float32 already.
template <class To, class From>
EPIFUSE_DEVICE auto round_through(From from) {
  if constexpr (kSame<To, bf16>) {
    return bit_cast<float>(round_pair<bf16>(0, convert<float>(from)));
  } else {
    return widen(convert<To>(from));
  }
}

template <class To, class From>
EPIFUSE_DEVICE Packed<To, 2> convert_pair(From first, From second) {
  if constexpr (kIsNarrowFloat<To> && (kConvertsFp8 || !kIsFp8<To>)) {
    return round_pair<To>(convert<float>(first), convert<float>(second));
  } else {
    return {{convert<To>(first), convert<To>(second)}};
  }
}

}  // namespace epifuse::device

#endif
