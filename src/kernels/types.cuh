// The types that kernels store. They only hold bits: convert.cuh gives them values.
#ifndef EPIFUSE_TYPES_CUH
#define EPIFUSE_TYPES_CUH

#define EPIFUSE_DEVICE __device__ __forceinline__

namespace epifuse::device {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};
/// A float32 of which the tensor cores read the upper 19 bits.
struct tf32 {
  u32 bits;
};

/// Neighbours in memory that move with one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packed {
  T at[kCount];
};

template <class A, class B>
inline constexpr bool kSame = false;
template <class T>
inline constexpr bool kSame<T, T> = true;

}  // namespace epifuse::device

#endif
