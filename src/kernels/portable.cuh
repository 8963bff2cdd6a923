// The GEMM for every GPU from sm_80 on: cp.async, ldmatrix and mma.sync, or plain FMA for true float32.
//
// All warps both load and multiply. The epilogue's shared memory lies over the ring.
#ifndef EPIFUSE_PORTABLE_CUH
#define EPIFUSE_PORTABLE_CUH

#include "block_scales.cuh"
#include "portable_copy.cuh"
#include "split_k.cuh"
#include "staging.cuh"

namespace epifuse::device {

/// What a warp multiplies. The epilogue wants a few rows of the tile's whole width, but shared memory's bandwidth
/// bounds the main loop, and a squarer patch reads less of it. So where that pays, two neighbouring warps each take
/// both's rows and half of the columns, and trade at the end.
template <class Kernel>
struct Patch {
  using Sum = typename Kernel::Sum;
  static constexpr bool kTrades = Kernel::kTileColumns > 32 * Kernel::kAtoms;
  /// Of 16 rows each: the warp's own, and then its neighbour's.
  static constexpr int kStrips = Kernel::kAtoms * (kTrades ? 2 : 1);
  static constexpr int kColumns = Kernel::kTileColumns / (kTrades ? 2 : 1);

  Place<Kernel> place;
  Sum sums[kStrips][kColumns / 2] = {};

  EPIFUSE_DEVICE int first_row(int strip) const {
    return (place.first_row(0) ^ strip / Kernel::kAtoms * 16) + strip % Kernel::kAtoms * kAtomRows;
  }
  EPIFUSE_DEVICE int first_column() const { return kTrades ? (place.warp & 1) * kColumns : 0; }

  /// Leaves the warp's own rows in `own`. It uses the ring's memory, and frees it again.
  EPIFUSE_DEVICE void deliver(Sums<Kernel>& own) const {
    if constexpr (kTrades) {
      trade(own);
    } else {
#pragma unroll
      for (int i = 0; i < kStrips * kColumns / 2; ++i) {
        own[i / (kColumns / 2)][i % (kColumns / 2)] = sums[i / (kColumns / 2)][i % (kColumns / 2)];
      }
    }
  }

  EPIFUSE_DEVICE void trade(Sums<Kernel>& own) const {
    using Four = Packed<Sum, 4>;
    constexpr int kFours = kColumns / 8;
    constexpr int kPitch = Kernel::kWarpgroups * kWarpgroupThreads * sizeof(Four);
    static_assert(Kernel::kAtoms * kFours * kPitch <= Kernel::kStages * Kernel::kStageBytes);
    const u32 outbox = shared_base() + threadIdx.x * sizeof(Four);
    const u32 inbox = shared_base() + (threadIdx.x ^ 32) * sizeof(Four);
#pragma unroll
    for (int i = 0; i < Kernel::kAtoms * kFours; ++i) {
      const Sum* four = &sums[Kernel::kAtoms + i / kFours][i % kFours * 4];
      store_shared(outbox + i * kPitch, Four{{four[0], four[1], four[2], four[3]}});
    }
    sync_block();
    const bool has_left = first_column() == 0;
#pragma unroll
    for (int i = 0; i < Kernel::kAtoms * kFours; ++i) {
      const Four received = load_shared<Four>(inbox + i * kPitch);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int atom = i / kFours;
        const int at = i % kFours * 4 + j;
        own[atom][at] = has_left ? sums[atom][at] : received.at[j];
        own[atom][kColumns / 2 + at] = has_left ? received.at[j] : sums[atom][at];
      }
    }
    sync_block();
  }
};

/// The tensor cores cut off a float32's low bits, so half of the last that they keep is added first.
EPIFUSE_DEVICE u32 round_for_tf32(u32 bits) { return (bits & 0x7F800000) == 0x7F800000 ? bits : bits + 0x1000; }

/// Loads 16 of M or N from `mn` on, and a quarter of a step's K. The four 8 x 8 matrices come in the order that
/// mma.sync takes them: for A both halves of M and then the other half of K, and for B the other way round.
template <class T, bool kKMajor, bool kIsA>
EPIFUSE_DEVICE void load_factor(u32 (&registers)[4], u32 stage, u32 mn, u32 quarter, u32 lane) {
  const u32 mn_half = kIsA ? lane / 8 % 2 : lane / 16;
  const u32 k_half = kIsA ? lane / 16 : lane / 8 % 2;
  if constexpr (kKMajor) {
    const u32 offset = mn_half * 8 * kSwizzleBytes + chunk_offset(lane % 8, 2 * quarter + k_half);
    load_matrices<false>(registers, stage + offset + mn * kSwizzleBytes);
  } else {
    const u32 offset = k_half * 8 * kSwizzleBytes + chunk_offset(lane % 8, mn % kPanelMn / 8 + mn_half);
    load_matrices<true>(registers, stage + offset + (mn / kPanelMn * kPanelMn + quarter * 16) * kSwizzleBytes);
  }
  if constexpr (kSame<T, tf32>) {
#pragma unroll
    for (u32& bits : registers) bits = round_for_tf32(bits);
  }
}

/// A patch's operands for a quarter of a step.
template <class Kernel>
struct Factors {
  using T = typename Kernel::A;
  static constexpr int kStrips = Patch<Kernel>::kStrips;
  static constexpr int kPairs = Patch<Kernel>::kColumns / 16;

  u32 a[kStrips][4];
  u32 b[kPairs][4];

  template <class Ring>
  EPIFUSE_DEVICE void load(const Patch<Kernel>& patch, const Ring& ring, int quarter) {
    const int lane = patch.place.lane;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      load_factor<T, Kernel::kAIsKMajor, true>(a[i], ring.a_stage(), patch.first_row(i), quarter, lane);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      load_factor<T, Kernel::kBIsKMajor, false>(b[i], ring.b_stage(), patch.first_column() + 16 * i, quarter, lane);
    }
  }

  /// It snakes, so that each product shares an operand with the one before.
  EPIFUSE_DEVICE void multiply_into(Patch<Kernel>& patch) const {
#pragma unroll
    for (int i = 0; i < 2 * kPairs * kStrips; ++i) {
      const int octet = i / kStrips;
      const int strip = octet % 2 == 0 ? i % kStrips : kStrips - 1 - i % kStrips;
      mma<T>(&patch.sums[strip][4 * octet], a[strip], b[octet / 2][octet % 2 * 2], b[octet / 2][octet % 2 * 2 + 1]);
    }
  }
};

/// Each quarter's factors are loaded while the quarter before is multiplied, across the end of a step too.
template <class Kernel>
struct MmaMultiplier {
  template <class Ring>
  EPIFUSE_DEVICE static void run(Patch<Kernel>& patch, Ring& ring, u32 steps) {
    Factors<Kernel> factors[2];
    factors[0].load(patch, ring, 0);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int next = (quarter + 1) % 4;
        if (next == 0) ring.await_next();
        factors[next % 2].load(patch, ring, next);
        ring.fill(next);
        factors[quarter % 2].multiply_into(patch);
      }
    }
  }
};

/// Adds the products of one chunk's four k, for a thread's own cells.
template <class Kernel, class Ring>
EPIFUSE_DEVICE void multiply_chunk(Patch<Kernel>& patch, const Ring& ring, u32 chunk) {
  static_assert(Kernel::kAIsKMajor && Kernel::kBIsKMajor);
  using Four = Packed<float, 4>;
  constexpr int kRows = 2 * Patch<Kernel>::kStrips;
  const u32 lane = patch.place.lane;
  Four a[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const u32 octet = patch.first_row(row / 2) + row % 2 * 8;
    a[row] = load_shared<Four>(ring.a_stage() + chunk_offset(lane / 4, chunk) + octet * kSwizzleBytes);
  }
#pragma unroll
  for (int column = 0; column < Patch<Kernel>::kColumns / 4; ++column) {
    const u32 octet = patch.first_column() + column / 2 * 8;
    const auto b =
        load_shared<Four>(ring.b_stage() + chunk_offset(lane % 4 * 2 + column % 2, chunk) + octet * kSwizzleBytes);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float& sum = patch.sums[row / 2][column / 2 * 4 + row % 2 * 2 + column % 2];
#pragma unroll
      for (int k = 0; k < 4; ++k) sum = fma(a[row].at[k], b.at[k], sum);
    }
  }
}

template <class Kernel>
struct FmaMultiplier {
  template <class Ring>
  EPIFUSE_DEVICE static void run(Patch<Kernel>& patch, Ring& ring, u32 steps) {
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
#pragma unroll
      for (int share = 1; share < 4; ++share) ring.fill(share);
      // Unrolled, a step would not fit in the instruction cache.
#pragma unroll 1
      for (u32 chunk = 0; chunk < kRowChunks; ++chunk) multiply_chunk(patch, ring, chunk);
      ring.await_next();
      ring.fill(0);
    }
  }
};

/// Adds some steps of a block-scaled stretch to `sums`. The ring starts afresh for each block, which is slow.
template <class Kernel, class Segment>
EPIFUSE_DEVICE void multiply_blocks(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place,
                                    int stretch, Steps steps, Sums<Kernel>& sums) {
#pragma unroll 1
  while (steps.count > 0) {
    const u32 count = smaller(steps.count, (kScaleBlock - steps.first_k % kScaleBlock) / Kernel::kStepK);
    Patch<Kernel> patch{.place = place};
    CopyRing<Kernel, Segment> ring(p, tile, stretch, {steps.first_k, count});
    Kernel::Multiplier::run(patch, ring, count);
    ring.drain();
    Sums<Kernel> fresh;
    patch.deliver(fresh);
    add_scaled_block<Kernel, Segment>(p, tile, place, stretch, steps.first_k / kScaleBlock, fresh, sums);
    steps = {steps.first_k + count * Kernel::kStepK, steps.count - count};
  }
}

template <class Kernel, class Segment>
EPIFUSE_DEVICE void multiply_tile(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place,
                                  Sums<Kernel>& sums) {
  using Stretches = typename Kernel::Stretches;
  sync_block();  // The last tile's epilogue is done with the ring's memory.
  const auto multiply = [&](int first, int end, u32 /*steps*/) {
    if constexpr (Stretches::kScalesBlocks) {
      clear(sums);
#pragma unroll 1
      for (int stretch = first; stretch < end; ++stretch)
        multiply_blocks<Kernel, Segment>(p, tile, place, stretch, steps_in<Kernel>(p, tile, stretch, stretch + 1),
                                         sums);
      return;
    }
    Patch<Kernel> patch{.place = place};
#pragma unroll 1
    for (int stretch = first; stretch < end; ++stretch) {
      const Steps steps = steps_in<Kernel>(p, tile, stretch, stretch + 1);
      if (Stretches::kCount > 1 && steps.count == 0) continue;
      CopyRing<Kernel, Segment> ring(p, tile, stretch, steps);
      Kernel::Multiplier::run(patch, ring, steps.count);
      ring.drain();
    }
    patch.deliver(sums);
  };
  if constexpr (Stretches::kScaledSubtotals > 0) {
    Subtotals<Kernel, Segment>{p, tile, place}.template sum<Stretches::kSubtotals>(sums, multiply);
  } else {
    multiply(0, Stretches::kCount, tile.steps);
  }
}

template <class Kernel>
EPIFUSE_DEVICE void run_gemm(const typename Kernel::Params& p) {
  // The shuffle tells the compiler that a warp never diverges on this.
  const Place<Kernel> place{.lane = static_cast<int>(threadIdx.x % 32),
                            .warp = shuffle(static_cast<int>(threadIdx.x / 32), 0)};
  Slots<Kernel> slots{.place = place};
  wait_for_previous_kernel(Kernel::kLetsNextKernelStart);
  for (typename Kernel::Scheduler scheduler; scheduler.has_tile(p); scheduler.advance()) {
    const Tile tile = scheduler.tile(p);
    open_counter(p, tile, place);
    Kernel::with_segment(p, tile, [&]<class Segment>(Segment) {
      const auto multiply = [&](Sums<Kernel>& sums, NoFeed, auto prepare) {
        multiply_tile<Kernel, Segment>(p, tile, place, sums);
        prepare();
        return finishes_tile(p, tile, place, sums);
      };
      Segment::run(p, tile, place, slots, multiply);
    });
  }
}

}  // namespace epifuse::device

#endif
