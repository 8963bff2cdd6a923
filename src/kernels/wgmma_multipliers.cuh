// Multiplies stages by wgmma, with both operands in shared memory.
//
// A multiplier's `run` takes `steps` stages from the ring, at least one, releases each, and leaves their product in
// `sums`. It lets `subtotals` lead it through the scaled ones, tells `pacer` of each step, and calls `meanwhile` once,
// as soon as the tensor cores have all their work.
#ifndef EPIFUSE_WGMMA_MULTIPLIERS_CUH
#define EPIFUSE_WGMMA_MULTIPLIERS_CUH

#include "ring.cuh"

namespace epifuse::device {

/// Before CUDA 12.9, ptxas serialises every wgmma (C7515) if the first one's sums are undefined, though it ignores
/// them.
#if defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209
inline constexpr bool kNeedsDefinedSums = true;
#else
inline constexpr bool kNeedsDefinedSums = false;
#endif

/// A matrix in the 128-byte swizzle: 1024 bytes to the next 8 of the dim that is not contiguous, and if it is not
/// K-major, 8192 bytes to the next 64 of M or N.
EPIFUSE_DEVICE u64 matrix_descriptor(u32 address) {
  return (address & 0x3FFFF) >> 4 | u64{8192 >> 4} << 16 | u64{1024 >> 4} << 32 | u64{1} << 62;
}

/// Issues quarter `quarter` of a step, for atom `atom` of those at descriptor `a`.
template <class Kernel, class Sum, int kCount>
EPIFUSE_DEVICE void multiply_quarter(Sum (&sums)[kCount], u64 a, u64 b, int atom, int quarter, bool accumulate) {
  a += (atom * kAtomRows * kSwizzleBytes + quarter * (Kernel::kAIsKMajor ? 32 : 2048)) >> 4;
  b += (quarter * (Kernel::kBIsKMajor ? 32 : 2048)) >> 4;
  wgmma<typename Kernel::A, typename Kernel::B, Kernel::kAIsKMajor, Kernel::kBIsKMajor>(sums, a, b, accumulate);
}

template <class Sum, int kCount>
EPIFUSE_DEVICE void pin_registers(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin_register(sums[i]);
}

/// This warpgroup's first atom of A in the ring's current stage.
template <class Kernel>
EPIFUSE_DEVICE u64 a_descriptor(const Ring<Kernel>& ring, Place<Kernel> place) {
  return matrix_descriptor(ring.a() + place.warpgroup_in_tile() * Kernel::kAtoms * kAtomRows * kSwizzleBytes);
}

/// Sums in the tensor cores, and keeps one step in flight.
template <class Kernel>
struct WgmmaMultiplier {
  template <class Subtotals, class Pacer, class Meanwhile>
  EPIFUSE_DEVICE static void run(Sums<Kernel>& sums, u32 steps, Ring<Kernel>& ring, Place<Kernel> place,
                                 const Subtotals& subtotals, Pacer& pacer, Meanwhile meanwhile) {
    constexpr int kScaled = Kernel::Stretches::kScaledSubtotals;
    if constexpr (kNeedsDefinedSums) clear(sums);
    u32 previous = 0;
    u32 done = 0;
    const auto issue = [&](u32 count) {
#pragma unroll 1
      for (u32 step = 0; step < count; ++step) {
        const u64 a = a_descriptor(ring, place);
        const u64 b = matrix_descriptor(ring.b());
        ring.await_full();
        wgmma_fence();
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
          for (int atom = 0; atom < Kernel::kAtoms; ++atom) {
            multiply_quarter<Kernel>(sums[atom], a, b, atom, quarter, kScaled > 0 || quarter > 0 || step > 0);
          }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) ring.release(previous, place.lane);
        pacer.after_step(done + step);
        previous = ring.stage;
        ring.advance();
      }
    };
    const auto drain = [&](bool holds_a_stage) {
      wgmma_wait<0>();
#pragma unroll
      for (int atom = 0; atom < Kernel::kAtoms; ++atom) pin_registers(sums[atom]);
      if (holds_a_stage) ring.release(previous, place.lane);
    };

    take_turn(place);
    if constexpr (kScaled > 0) {
      subtotals.template sum<kScaled>(sums, [&](int, int, u32 count) {
        issue(count);
        drain(true);
        done += count;
      });
    }
    issue(steps - done);
    pass_turn(place);
    meanwhile();
    drain(kScaled == 0 || done < steps);
  }
};

/// How the sums of one wgmma, which start at a thread's sum `first` of an atom, are added to the total. It is made
/// while the wgmma runs.
template <class Kernel>
struct Unscaled {
  /// Whether `add` reads the stage.
  static constexpr bool kHoldsStage = false;

  EPIFUSE_DEVICE Unscaled(const Ring<Kernel>&, Place<Kernel>, int /*atom*/, int /*first*/) {}
  EPIFUSE_DEVICE float add(float sum, float fresh, int /*i*/) const { return sum + fresh; }
};

/// The tensor cores keep too few bits of an fp8 sum, so this adds each step's in float32. While one warpgroup adds, the
/// other multiplies.
template <class Kernel, template <class> class Scales = Unscaled>
struct PromotingMultiplier {
  template <class Subtotals, class Pacer, class Meanwhile>
  EPIFUSE_DEVICE static void run(Sums<Kernel>& sums, u32 steps, Ring<Kernel>& ring, Place<Kernel> place,
                                 const Subtotals& subtotals, Pacer& pacer, Meanwhile meanwhile) {
    constexpr int kScaled = Kernel::Stretches::kScaledSubtotals;
    u32 done = 0;
    if constexpr (kScaled > 0) {
      subtotals.template sum<kScaled>(sums, [&](int, int, u32 count) {
        add_steps(sums, done, done + count, ring, place, pacer);
        done += count;
      });
    } else {
      clear(sums);
    }
    add_steps(sums, done, steps, ring, place, pacer);
    meanwhile();
  }

  template <class Pacer>
  EPIFUSE_DEVICE static void add_steps(Sums<Kernel>& sums, u32 first, u32 end, Ring<Kernel>& ring, Place<Kernel> place,
                                       Pacer& pacer) {
    constexpr int kCount = Kernel::kWgmmaColumns / 2;
    constexpr int kPieces = Kernel::kTileColumns / Kernel::kWgmmaColumns;
    constexpr bool kHoldsStage = Scales<Kernel>::kHoldsStage;
#pragma unroll 1
    for (u32 step = first; step < end; ++step, ring.advance()) {
      const u64 a = a_descriptor(ring, place);
      ring.await_full();
#pragma unroll
      for (int piece = 0; piece < Kernel::kAtoms * kPieces; ++piece) {
        const int atom = piece / kPieces;
        const u64 b = matrix_descriptor(ring.b() + piece % kPieces * Kernel::kWgmmaColumns * kSwizzleBytes);
        float fresh[kCount];
        wgmma_fence();
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) multiply_quarter<Kernel>(fresh, a, b, atom, quarter, quarter > 0);
        wgmma_commit();
        const int at = piece % kPieces * kCount;
        const Scales<Kernel> scales(ring, place, atom, at);
        wgmma_wait<0>();
        pin_registers(fresh);
        if (!kHoldsStage && piece == Kernel::kAtoms * kPieces - 1) ring.release(ring.stage, place.lane);
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[atom][at + i] = scales.add(sums[atom][at + i], fresh[i], i);
        pin_registers(sums[atom]);
      }
      if constexpr (kHoldsStage) {
        sync_warp();
        ring.release(ring.stage, place.lane);
      }
      pacer.after_step(step);
    }
  }
};

}  // namespace epifuse::device

#endif
