// The PTX that moves data, synchronises and multiplies. With ptx_math.cuh it holds all the inline PTX there is, so that
// a host twin of the two can run every other line of a kernel on a CPU.
//
// A `u32` that names shared memory is an address in the block's shared window.
#ifndef EPIFUSE_PTX_CUH
#define EPIFUSE_PTX_CUH

#include "types.cuh"

namespace epifuse::device {

struct alignas(128) TensorMap {
  u64 opaque[16];
};

/// Ends the kernel with an error. `brkpt` gives the same instruction as `trap`, but around a `trap` ptxas does not use
/// the registers that a warpgroup has gained, and spills the sums.
EPIFUSE_DEVICE void trap_if(bool condition) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p brkpt;}" ::"r"(static_cast<int>(condition)));
}

// Shared memory

extern __shared__ __align__(1024) char dynamic_shared[];

/// The start of dynamic shared memory, a multiple of 1024.
EPIFUSE_DEVICE u32 shared_base() { return __cvta_generic_to_shared(dynamic_shared); }

template <class T>
EPIFUSE_DEVICE T load_shared(u32 address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <class T>
EPIFUSE_DEVICE void store_shared(u32 address, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

/// Four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
EPIFUSE_DEVICE void load_matrices(u32 (&r)[4], u32 address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address));
  }
}

/// The inverse of load_matrices, from sm_90 on.
template <bool kTransposed>
EPIFUSE_DEVICE void store_matrices(u32 address, const u32 (&r)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3]));
  } else {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3]));
  }
}

// Warps, blocks and grids

/// `value` as lane `lane` holds it. T has 4 or 8 bytes, and the whole warp takes part.
template <class T>
EPIFUSE_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <class T>
EPIFUSE_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0U, value, lane_mask);
}

/// A bit for each lane.
EPIFUSE_DEVICE u32 vote(bool yes) { return __ballot_sync(~0U, yes); }

EPIFUSE_DEVICE void sync_warp() { __syncwarp(); }
EPIFUSE_DEVICE void sync_block() { __syncthreads(); }

/// Named barriers 1 to 15: `threads` counts those that sync and those that only arrive.
EPIFUSE_DEVICE void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
EPIFUSE_DEVICE void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

EPIFUSE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// No thread may touch global memory before this. With `lets_next_start`, the next kernel's blocks may take whatever
/// room there is on any SM from now on, and run their own preamble (PDL).
EPIFUSE_DEVICE void wait_for_previous_kernel([[maybe_unused]] bool lets_next_start) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (lets_next_start) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// A whole warpgroup gives up registers, or waits to get more.
template <int kCount>
EPIFUSE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
EPIFUSE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Global memory that blocks share within a kernel

EPIFUSE_DEVICE u64 compare_and_swap(u64* address, u64 expected, u64 desired) {
  return atomicCAS(address, expected, desired);
}

/// Returns the value before. It releases and acquires at the scope of the GPU.
EPIFUSE_DEVICE u64 increment(u64* address) {
  u64 before;
  asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(address) : "memory");
  return before;
}

/// Reads from L2, where another block's writes are.
template <class T>
EPIFUSE_DEVICE Packed<T, 4> load_coherent(const Packed<T, 4>* address) {
  static_assert(sizeof(T) == 4);
  const uint4 bits = __ldcg(reinterpret_cast<const uint4*>(address));
  Packed<T, 4> value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Asynchronous copies and warp matrix products, from sm_80 on

/// Fills 16 bytes of shared memory: `bytes` of them from `source`, and the rest with zeros. Both are aligned to 16.
EPIFUSE_DEVICE void copy_async(u32 destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
               : "memory");
}

/// The same for 4 bytes, which are zeros unless the source `exists`.
EPIFUSE_DEVICE void copy_word_async(u32 destination, const void* source, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source), "r"(exists ? 4 : 0)
               : "memory");
}

/// Closes this thread's group of copies.
EPIFUSE_DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but this thread's `kPending` latest groups have landed.
template <int kPending>
EPIFUSE_DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Adds A x B, over 32 bytes of K, to four `sums` (16 rows, 8 columns). T is f16, bf16, tf32 or i8.
template <class T, class Sum>
EPIFUSE_DEVICE void mma(Sum* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define EPIFUSE_MMA(shape, types, kind)                                           \
  asm volatile("mma.sync.aligned." shape ".row.col." types                        \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, f16>) {
    EPIFUSE_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (kSame<T, bf16>) {
    EPIFUSE_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<T, tf32>) {
    EPIFUSE_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  } else {
    static_assert(kSame<T, i8>);
    EPIFUSE_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  }
#undef EPIFUSE_MMA
}

// Transaction barriers, from sm_90 on

EPIFUSE_DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
EPIFUSE_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Arrives, and holds the phase open until `bytes` more have landed.
EPIFUSE_DEVICE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

EPIFUSE_DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Arrives once all of this thread's `copy_async`s so far have landed.
EPIFUSE_DEVICE void copy_async_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Arrives on the barrier at this address in block `rank` of the cluster.
EPIFUSE_DEVICE void barrier_arrive_on(u32 barrier, int rank) {
  asm volatile(
      "{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

/// Waits until the phase of this parity is over. With EPIFUSE_WATCHDOG defined, a hang becomes a launch error.
EPIFUSE_DEVICE void barrier_wait(u32 barrier, u32 parity) {
  u32 done = 0;
  [[maybe_unused]] u32 spins = 0;
  do {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
#ifdef EPIFUSE_WATCHDOG
    if (++spins > (1U << 20)) asm volatile("trap;");
#endif
  } while (!done);
}

// The tensor memory accelerator, from sm_90 on. Every map has rank 3.

struct BoxOrigin {
  int x, y, z;
};

EPIFUSE_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

EPIFUSE_DEVICE void tma_load(u32 destination, const TensorMap& map, BoxOrigin at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
      : "memory");
}

/// `policy` is from `cache_policy`.
EPIFUSE_DEVICE void tma_load(u32 destination, const TensorMap& map, BoxOrigin at, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
      : "memory");
}

/// Delivers the box, and its count of bytes, to the same addresses in each block of the cluster that `blocks` has a bit
/// for.
EPIFUSE_DEVICE void tma_load_multicast(u32 destination, const TensorMap& map, BoxOrigin at, u32 barrier, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(blocks)
      : "memory");
}

// A whole warp calls these, and one lane, always the same, acts for it. With no branch to pick the lane, ptxas can work
// out the operands amid other code.

#define EPIFUSE_ELECTED(instruction) "{.reg .pred p; elect.sync _|p, -1; @p " instruction ";}"

EPIFUSE_DEVICE void warp_expect(u32 barrier, int bytes) {
  asm volatile(EPIFUSE_ELECTED("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1")::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Brings the box into L2.
EPIFUSE_DEVICE void warp_prefetch(const TensorMap& map, BoxOrigin at) {
  asm volatile(EPIFUSE_ELECTED("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}]")::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z)
               : "memory");
}

EPIFUSE_DEVICE void warp_load(u32 destination, const TensorMap& map, BoxOrigin at, u32 barrier) {
  asm volatile(EPIFUSE_ELECTED("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                               "[%0], [%1, {%2, %3, %4}], [%5]")::"r"(destination),
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
               : "memory");
}

/// What `streams` is the first to leave L2 again. A policy is only for data that is touched once: with any, even the
/// normal one, neighbouring SMs' reads of the same cache lines are no longer served as one.
EPIFUSE_DEVICE u64 cache_policy(bool streams) {
  u64 first = 0;
  u64 normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return streams ? first : normal;
}

EPIFUSE_DEVICE void warp_load(u32 destination, const TensorMap& map, BoxOrigin at, u32 barrier, u64 policy) {
  asm volatile(EPIFUSE_ELECTED("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6")::"r"(destination),
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(policy)
               : "memory");
}

EPIFUSE_DEVICE void warp_store(const TensorMap& map, BoxOrigin at, u32 source, u64 policy) {
  asm volatile(EPIFUSE_ELECTED("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint "
                               "[%0, {%1, %2, %3}], [%4], %5")::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(source), "l"(policy)
               : "memory");
}

#undef EPIFUSE_ELECTED

/// Closes this thread's group of stores.
EPIFUSE_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but this thread's `kPending` latest groups have read their shared memory.
template <int kPending>
EPIFUSE_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// Orders this thread's ordinary accesses to shared memory before later ones by TMA.
EPIFUSE_DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Warpgroup matrix products, on sm_90a

EPIFUSE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
EPIFUSE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
EPIFUSE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving the uses of an accumulator across a wait.
EPIFUSE_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
EPIFUSE_DEVICE void pin_register(i32& value) { asm volatile("" : "+r"(value)::"memory"); }
EPIFUSE_DEVICE void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#ifdef EPIFUSE_WGMMA
/// `sums` (64 rows, 2 * kCount columns) = A x B over 32 bytes of K, plus `sums` if `accumulate`. `a` and `b` are matrix
/// descriptors. An operand that is not K-major is M- or N-major.
///
/// The instruction's text spells its shape, its types and every register, so the printer defines it as a macro.
template <class A, class B, bool kAIsKMajor, bool kBIsKMajor, class Sum, int kCount>
EPIFUSE_DEVICE void wgmma(Sum (&sums)[kCount], u64 a, u64 b, bool accumulate) {
  EPIFUSE_WGMMA(sums, a, b, static_cast<int>(accumulate));
}
#endif

#ifdef EPIFUSE_WGMMA_FROM_REGISTERS
/// The same, with each warp's 16 rows of A in registers, as `mma` takes them. They may not change until it is done.
template <class A, class B, bool kBIsKMajor = true, class Sum, int kCount>
EPIFUSE_DEVICE void wgmma_from_registers(Sum (&sums)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  EPIFUSE_WGMMA_FROM_REGISTERS(sums, a, b, static_cast<int>(accumulate));
}
#endif

#ifdef EPIFUSE_WGMMA_SPARSE
/// The same over 64 bytes of K, of which a K-major A holds two in each four. A nibble of `metadata` gives their places,
/// and may not change until it is done. Let r be `lane / 4` of the warp's 16 rows, and q be `lane % 4`. For 16-bit
/// types only lanes with `q / 2 == kSelector` count, and have 16 of K from `16 * (q % 2)` on: row r in the low half,
/// and r + 8 in the high. For 8-bit types a lane has row `r + 8 * (q % 2)`, and 32 of K from `32 * (q / 2)` on.
template <class A, class B, bool kBIsKMajor, int kSelector, class Sum, int kCount>
EPIFUSE_DEVICE void wgmma_sparse(Sum (&sums)[kCount], u64 a, u64 b, u32 metadata, bool accumulate) {
  EPIFUSE_WGMMA_SPARSE(sums, a, b, metadata, kSelector, static_cast<int>(accumulate));
}
#endif

}  // namespace epifuse::device

#endif
