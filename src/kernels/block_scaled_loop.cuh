// The Hopper main loop of block-scaled fp8. A step is one block of K, and its scales travel in its stage.
#ifndef EPIFUSE_BLOCK_SCALED_LOOP_CUH
#define EPIFUSE_BLOCK_SCALED_LOOP_CUH

#include "block_scales.cuh"
#include "tma_producer.cuh"
#include "wgmma_multipliers.cuh"

namespace epifuse::device {

/// One warp loads A and B by TMA. Two more copy the scales one by one, so they may have any strides, and a group may
/// start at any row. TmaProducer explains the members.
template <class Kernel>
struct ScaleProducer {
  static constexpr int kCopiers = 64;
  static constexpr int kThreads = 32 + kCopiers;
  static constexpr int kArrivals = 1 + kCopiers;
  static constexpr bool kNeedsProxyFence = false;

  template <class BeforeLoads>
  EPIFUSE_DEVICE static void fill(const typename Kernel::Params& p, const Tile& tile, Ring<Kernel>& ring,
                                  BeforeLoads before_loads) {
    static_assert(Kernel::kStepK == kScaleBlock);
    const int thread = threadIdx.x % kWarpgroupThreads;
    if (thread >= 32) {
      before_loads();
#pragma unroll 1
      for (int stretch = 0; stretch < Kernel::Stretches::kCount; ++stretch) {
        Kernel::with_segment(
            p, tile, [&]<class Segment>(Segment) { copy_scales<Segment>(p, tile, stretch, thread - 32, ring); });
      }
      return;
    }
    if (thread == 0) {
      TmaProducer<Kernel>::fill(p, tile, ring, before_loads);
    } else {
      ring.skip(tile.steps);
    }
    sync_warp();
  }

  template <class Segment>
  EPIFUSE_DEVICE static void copy_scales(const typename Kernel::Params& p, const Tile& tile, int stretch, int copier,
                                         Ring<Kernel>& ring) {
    constexpr int kRun = Kernel::Stretches::kRunColumns;
    constexpr int kScales = Kernel::kTileRows + Kernel::kTileColumns / kRun;
    constexpr int kRounds = (kScales + kCopiers - 1) / kCopiers;
    const Steps steps = steps_in<Kernel>(p, tile, stretch, stretch + 1);
    ScaleLine lines[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int index = round * kCopiers + copier;
      lines[round] = round * kCopiers < Kernel::kTileRows
                         ? Kernel::Stretches::row_scales(p, tile, stretch, index)
                         : Segment::column_scales(p, tile, stretch, (index - Kernel::kTileRows) * kRun);
      lines[round].first = lines[round].at(steps.first_k / kScaleBlock);
    }
#pragma unroll 1
    for (u32 step = 0; step < steps.count; ++step, ring.advance()) {
      ring.await_empty();
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int index = round * kCopiers + copier;
        if ((round + 1) * kCopiers > kScales && index >= kScales) break;
        copy_word_async(scale_in_stage<Kernel>(ring.b(), index), lines[round].first, lines[round].exists);
        lines[round].first = lines[round].at(1);
      }
      copy_async_arrive(ring.full(ring.stage));
    }
  }
};

/// The scales of a thread's sums in one wgmma. See Unscaled.
template <class Kernel>
struct StageScales {
  static constexpr int kRun = Kernel::Stretches::kRunColumns;
  /// Few runs wait in registers. Many would not fit there.
  static constexpr bool kHoldsStage = kRun < 32;
  static constexpr int kHeld = kHoldsStage ? 1 : (Kernel::kWgmmaColumns + kRun - 1) / kRun;

  u32 b;
  int lane;
  /// The wgmma's first, among the thread's sums.
  int first;
  float rows[2];
  float runs[kHeld];

  EPIFUSE_DEVICE StageScales(const Ring<Kernel>& ring, Place<Kernel> place, int atom, int first)
      : b(ring.b()), lane(place.lane), first(first) {
    static_assert(Kernel::kWgmmaColumns == Kernel::kTileColumns || Kernel::kWgmmaColumns % kRun == 0);
#pragma unroll
    for (int own = 0; own < 2; ++own) rows[own] = read(place.first_row(atom) + fragment_row(lane, own));
#pragma unroll
    for (int run = 0; !kHoldsStage && run < kHeld; ++run) runs[run] = of_run(run * kRun / 2);
  }

  EPIFUSE_DEVICE float read(int index) const { return load_shared<float>(scale_in_stage<Kernel>(b, index)); }
  EPIFUSE_DEVICE float of_run(int i) const {
    return read(Kernel::kTileRows + run_start<Kernel>(lane, first + i) / kRun);
  }

  EPIFUSE_DEVICE float add(float sum, float fresh, int i) const {
    return fma(fresh, rows[own_row(i)] * (kHoldsStage ? of_run(i) : runs[2 * i / kRun % kHeld]), sum);
  }
};

template <class Kernel>
using ScalingMultiplier = PromotingMultiplier<Kernel, StageScales>;

}  // namespace epifuse::device

#endif
