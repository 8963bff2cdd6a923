// The ring of stages between a warp-specialised kernel's producer and its consumers.
#ifndef EPIFUSE_RING_CUH
#define EPIFUSE_RING_CUH

#include "tiles.cuh"

namespace epifuse::device {

/// One party's position in the ring. A stage holds a step of A, and then of B.
template <class Kernel>
struct Ring {
  u32 stage = 0;
  u32 phase = 0;

  EPIFUSE_DEVICE static u32 full(u32 stage) { return shared_base() + Kernel::kRingBarriersAt + 16 * stage; }
  EPIFUSE_DEVICE static u32 empty(u32 stage) { return full(stage) + 8; }
  EPIFUSE_DEVICE u32 a() const { return shared_base() + stage * Kernel::kStageBytes; }
  EPIFUSE_DEVICE u32 b() const { return a() + Kernel::kABytes; }

  EPIFUSE_DEVICE void await_empty() const { barrier_wait(empty(stage), phase ^ 1); }
  EPIFUSE_DEVICE void await_full() const {
    barrier_wait(full(stage), phase);
    if constexpr (Kernel::Producer::kNeedsProxyFence) fence_async_shared();
  }

  EPIFUSE_DEVICE void advance() {
    if (++stage == Kernel::kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
  EPIFUSE_DEVICE void skip(u32 steps) {
    phase ^= (stage + steps) / Kernel::kStages % 2;
    stage = (stage + steps) % Kernel::kStages;
  }

  /// Each warp that read the stage tells every block that writes to it.
  EPIFUSE_DEVICE static void release(u32 stage, int lane) {
    if constexpr (Kernel::kCluster == 1) {
      if (lane == 0) barrier_arrive(empty(stage));
    } else {
      if (lane < Kernel::kCluster) barrier_arrive_on(empty(stage), lane);
    }
  }
};

/// In ping-pong, named barrier 1 + w is warpgroup w's turn at the ring and the tensor cores.
template <class Kernel>
EPIFUSE_DEVICE void take_turn(Place<Kernel> place) {
  if constexpr (Kernel::kPingPong) sync_named(1 + place.warpgroup(), 2 * kWarpgroupThreads);
}
template <class Kernel>
EPIFUSE_DEVICE void pass_turn(Place<Kernel> place) {
  if constexpr (Kernel::kPingPong) arrive_named(2 - place.warpgroup(), 2 * kWarpgroupThreads);
}

}  // namespace epifuse::device

#endif
