// Included before every kernel that the twin compiles: CUDA's keywords, and the twins of kernels/ptx.cuh, whose guard
// it takes. It includes no standard header, and leaves the work to the simulator, so that a kernel compiles quickly.
#pragma once

#include "calls.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
// NOLINTEND(bugprone-reserved-identifier)

#define threadIdx (twin::thread_index())
#define blockIdx (twin::block_index())
#define blockDim (twin::block_size())
#define gridDim (twin::grid_size())

extern "C" void* memcpy(void* to, const void* from, decltype(sizeof 0) bytes) noexcept;

template <class A, class B>
constexpr auto min(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
constexpr auto max(A a, B b) {
  return a < b ? b : a;
}

#include "kernels/types.cuh"
#include "ptx_math.h"

#define EPIFUSE_PTX_CUH

namespace epifuse::device {

struct alignas(128) TensorMap {
  u64 opaque[16];
};

template <class T>
inline constexpr twin::Element kElement = kSame<T, f16>    ? twin::Element::F16
                                          : kSame<T, bf16> ? twin::Element::Bf16
                                          : kSame<T, e4m3> ? twin::Element::E4m3
                                          : kSame<T, e5m2> ? twin::Element::E5m2
                                          : kSame<T, i8>   ? twin::Element::I8
                                                           : twin::Element::Tf32;

using twin::trap_if;

// Shared memory

using twin::shared_base;

template <class T>
T load_shared(u32 address) {
  T value;
  twin::load_shared(&value, address, sizeof(T), alignof(T));
  return value;
}

template <class T>
void store_shared(u32 address, T value) {
  twin::store_shared(address, &value, sizeof(T), alignof(T));
}

template <bool kTransposed>
void load_matrices(u32 (&r)[4], u32 address) {
  twin::load_matrices(r, address, kTransposed);
}

template <bool kTransposed>
void store_matrices(u32 address, const u32 (&r)[4]) {
  twin::store_matrices(address, r, kTransposed);
}

// Warps, blocks and grids

template <class T>
T shuffle(T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  u64 bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = twin::shuffle(bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, static_cast<int>(threadIdx.x) ^ lane_mask);
}

inline u32 vote(bool yes) {
  u32 bits = u32{yes} << threadIdx.x % 32;
  for (int mask = 1; mask < 32; mask *= 2) bits |= shuffle_xor(bits, mask);
  return bits;
}

using twin::sync_block, twin::sync_cluster, twin::sync_warp;

inline void wait_for_previous_kernel(bool /*lets_next_start*/) { twin::wait_for_previous_kernel(); }
inline void sync_named(int barrier, int threads) { twin::sync_named(barrier, threads, true); }
inline void arrive_named(int barrier, int threads) { twin::sync_named(barrier, threads, false); }

template <int kCount>
void shrink_registers() {
  twin::set_registers(kCount, false);
}
template <int kCount>
void grow_registers() {
  twin::set_registers(kCount, true);
}

// Global memory that blocks share within a kernel

inline u64 compare_and_swap(u64* address, u64 expected, u64 desired) {
  twin::yield();
  const u64 found = *address;
  if (found == expected) *address = desired;
  return found;
}

inline u64 increment(u64* address) {
  twin::yield();
  return (*address)++;
}

template <class T>
Packed<T, 4> load_coherent(const Packed<T, 4>* address) {
  static_assert(sizeof(T) == 4);
  return *address;
}

// Asynchronous copies and warp matrix products

using twin::copy_async, twin::copy_async_arrive, twin::copy_async_commit;

inline void copy_word_async(u32 destination, const void* source, bool exists) {
  twin::copy_async(destination, source, exists ? 4 : 0, 4);
}

template <int kPending>
void copy_async_wait() {
  twin::copy_async_wait(kPending);
}

template <class T, class Sum>
void mma(Sum* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(kSame<T, i8> ? kSame<Sum, i32> : kSame<Sum, float> && sizeof(T) > 1);
  twin::mma(sums, a, b0, b1, kElement<T>);
}

// Transaction barriers

using twin::barrier_init, twin::barrier_wait;

inline void fence_barrier_init() {}
inline void barrier_expect(u32 barrier, int bytes) { twin::barrier_arrive(barrier, -1, bytes); }
inline void barrier_arrive(u32 barrier) { twin::barrier_arrive(barrier, -1, 0); }
inline void barrier_arrive_on(u32 barrier, int rank) { twin::barrier_arrive(barrier, rank, 0); }

// The tensor memory accelerator

struct BoxOrigin {
  int x, y, z;
};

inline void prefetch_map(const TensorMap& map) { twin::check_map(&map); }

inline void tma_load(u32 destination, const TensorMap& map, BoxOrigin at, u32 barrier, u64 /*policy*/ = 0) {
  twin::tma_load(destination, {&map, {at.x, at.y, at.z}}, barrier, -1);
}

inline void tma_load_multicast(u32 destination, const TensorMap& map, BoxOrigin at, u32 barrier, u16 blocks) {
  twin::tma_load(destination, {&map, {at.x, at.y, at.z}}, barrier, blocks);
}

/// Not lane 0, which a kernel may not count on.
inline bool is_elected() { return threadIdx.x % 32 == 5; }

inline u64 cache_policy(bool /*streams*/) { return 0; }

inline void warp_expect(u32 barrier, int bytes) {
  if (is_elected()) barrier_expect(barrier, bytes);
}

inline void warp_prefetch(const TensorMap& map, BoxOrigin at) {
  if (is_elected()) twin::tma_prefetch({&map, {at.x, at.y, at.z}});
}

inline void warp_load(u32 destination, const TensorMap& map, BoxOrigin at, u32 barrier, u64 /*policy*/ = 0) {
  if (is_elected()) tma_load(destination, map, at, barrier);
}

inline void warp_store(const TensorMap& map, BoxOrigin at, u32 source, u64 /*policy*/) {
  if (is_elected()) twin::tma_store({&map, {at.x, at.y, at.z}}, source);
}

template <int kPending>
void tma_store_wait() {
  twin::tma_store_wait(kPending);
}

using twin::fence_async_shared, twin::tma_store_commit;

// Warpgroup matrix products

using twin::wgmma_commit, twin::wgmma_fence;

template <int kPending>
void wgmma_wait() {
  twin::wgmma_wait(kPending);
}

inline void pin_register(float& /*value*/) {}
inline void pin_register(i32& /*value*/) {}
inline void pin_register(u32& /*value*/) {}

template <class A, class B, bool kAIsKMajor, bool kBIsKMajor, class Sum, int kCount>
twin::Wgmma checked_wgmma(Sum (&sums)[kCount], u64 a, u64 b, bool accumulate) {
  static_assert(kSame<A, B> || (sizeof(A) == 1 && sizeof(B) == 1 && !kSame<A, i8> && !kSame<B, i8>), "operand types");
  static_assert(kSame<A, i8> ? kSame<Sum, i32> : kSame<Sum, float>, "the type of the sums");
  static_assert(kSame<A, tf32> || sizeof(A) < 4, "wgmma takes no float32");
  static_assert(sizeof(A) == 2 || (kAIsKMajor && kBIsKMajor), "only 16-bit operands may be M- or N-major");
  static_assert(kCount % 4 == 0 && kCount <= 128 && (!kSame<A, i8> || kCount <= 16 || kCount % 8 == 0), "the width");
  return {sums, 2 * kCount, kElement<A>, kElement<B>, kAIsKMajor, kBIsKMajor, a, b, accumulate};
}

template <class A, class B, bool kAIsKMajor, bool kBIsKMajor, class Sum, int kCount>
void wgmma(Sum (&sums)[kCount], u64 a, u64 b, bool accumulate) {
  twin::wgmma(checked_wgmma<A, B, kAIsKMajor, kBIsKMajor>(sums, a, b, accumulate));
}

template <class A, class B, bool kBIsKMajor = true, class Sum, int kCount>
void wgmma_from_registers(Sum (&sums)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  twin::Wgmma product = checked_wgmma<A, B, true, kBIsKMajor>(sums, 0, b, accumulate);
  product.a_registers = a;
  twin::wgmma(product);
}

template <class A, class B, bool kBIsKMajor, int kSelector, class Sum, int kCount>
void wgmma_sparse(Sum (&sums)[kCount], u64 a, u64 b, u32 metadata, bool accumulate) {
  static_assert(sizeof(A) < 4 && kSelector >= 0 && kSelector < sizeof(A), "the selector");
  twin::Wgmma product = checked_wgmma<A, B, true, kBIsKMajor>(sums, a, b, accumulate);
  product.selector = kSelector;
  product.metadata = metadata;
  twin::wgmma(product);
}

}  // namespace epifuse::device
