// Fills stages by TMA, from one thread. The two blocks of a cluster each load half of what they share.
#ifndef EPIFUSE_TMA_PRODUCER_CUH
#define EPIFUSE_TMA_PRODUCER_CUH

#include "ring.cuh"
#include "stretches.cuh"

namespace epifuse::device {

/// Loads an operand's share of each step of one tile's stretch. `Operand` gives kBoxes, kBoxMn and `box(p, tile,
/// stretch, index)`, of which one without a map is not loaded. The `kSharers` blocks that need the same boxes take them
/// in turn.
template <class Operand, int kStepBytes, bool kKMajor, int kSharers>
struct OperandLoader {
  static constexpr int kBoxBytes = Operand::kBoxMn * kStepBytes;
  static constexpr int kOwnBoxes = (Operand::kBoxes + kSharers - 1) / kSharers;

  MappedBox boxes[kOwnBoxes];
  int first;
  /// What a step of all the boxes delivers.
  u32 bytes = Operand::kBoxes * kBoxBytes;

  template <class Params>
  EPIFUSE_DEVICE OperandLoader(const Params& p, const Tile& tile, int stretch, int rank) : first(rank % kSharers) {
#pragma unroll
    for (int i = 0; i < kOwnBoxes; ++i) boxes[i] = Operand::box(p, tile, stretch, first + i * kSharers);
    if constexpr (Operand::kTrimsBoxes) bytes = Operand::loaded_mn(p, tile) * kStepBytes;
  }

  /// A cache policy is optional, and only for boxes that are not shared.
  template <class... Policy>
  EPIFUSE_DEVICE void load(u32 destination, StepOrigin step, u32 barrier, Policy... policy) const {
#pragma unroll
    for (int i = 0; i < kOwnBoxes; ++i) {
      const int index = first + i * kSharers;
      if (Operand::kBoxes % kSharers != 0 && index == Operand::kBoxes) break;
      const auto [map, mn, first_outer] = boxes[i];
      if (Operand::kTrimsBoxes && map == nullptr) continue;
      const int outer = first_outer + step.outer;
      const BoxOrigin at = kKMajor ? BoxOrigin{step.k, mn, outer} : BoxOrigin{mn, step.k, outer};
      if constexpr (kSharers > 1) {
        tma_load_multicast(destination + index * kBoxBytes, *map, at, barrier, 0b11);
      } else {
        tma_load(destination + index * kBoxBytes, *map, at, barrier, policy...);
      }
    }
  }
};

/// Loads a step of B into the ring's current stage.
template <class Kernel, class Loader>
EPIFUSE_DEVICE void load_b(const typename Kernel::Params& p, const Loader& b, StepOrigin step,
                           const Ring<Kernel>& ring) {
  if constexpr (Kernel::kHasPolicyForB) {
    b.load(ring.b(), step, ring.full(ring.stage), cache_policy(p.b_streams));
  } else {
    b.load(ring.b(), step, ring.full(ring.stage));
  }
}

template <class Kernel>
struct TmaProducer {
  /// The threads that call `fill`, from the first of the producer's warps on.
  static constexpr int kThreads = 1;
  /// The arrivals that make a stage full.
  static constexpr int kArrivals = 1;
  /// Whether it writes stages in a way that wgmma sees only after a fence.
  static constexpr bool kNeedsProxyFence = false;

  /// Fills a stage for each of the tile's steps. Calls `before_loads` before it reads global memory.
  template <class BeforeLoads>
  EPIFUSE_DEVICE static void fill(const typename Kernel::Params& p, const Tile& tile, Ring<Kernel>& ring,
                                  BeforeLoads before_loads) {
    constexpr int kAStepBytes = Kernel::kStepK * sizeof(typename Kernel::A);
    constexpr int kBStepBytes = Kernel::kStepK * sizeof(typename Kernel::B);
    const int rank = blockIdx.x % Kernel::kCluster;
#pragma unroll 1
    for (int stretch = 0; stretch < Kernel::Stretches::kCount; ++stretch) {
      const OperandLoader<typename Kernel::Rows, kAStepBytes, Kernel::kAIsKMajor, Kernel::kClusterColumns> a(
          p, tile, stretch, rank);
      Kernel::with_segment(p, tile, [&]<class Segment>(Segment) {
        const OperandLoader<Segment, kBStepBytes, Kernel::kBIsKMajor, Kernel::kClusterRows> b(p, tile, stretch, rank);
        const Steps steps = steps_in<Kernel>(p, tile, stretch, stretch + 1);
        if (stretch == 0) before_loads();
#pragma unroll 1
        for (u32 step = 0; step < steps.count; ++step, ring.advance()) {
          const StepOrigin k = Kernel::Scheduler::step_origin(tile, steps.first_k + step * Kernel::kStepK);
          ring.await_empty();
          barrier_expect(ring.full(ring.stage), a.bytes + b.bytes);
          a.load(ring.a(), k, ring.full(ring.stage));
          load_b(p, b, k, ring);
        }
      });
    }
  }
};

}  // namespace epifuse::device

#endif
