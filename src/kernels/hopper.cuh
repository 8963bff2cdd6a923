// The Hopper GEMM: persistent and warp-specialised.
//
// A producer feeds a ring of stages. The consumer warpgroups either share each tile, or take tiles in turn, so that
// one's epilogue runs beside the other's main loop. plan/main_loops.cpp names three classes:
// `Scheduler` says which tiles, `Producer` fills their stages, and `Multiplier` multiplies those.
#ifndef EPIFUSE_HOPPER_CUH
#define EPIFUSE_HOPPER_CUH

#include "ring.cuh"
#include "split_k.cuh"
#include "staging.cuh"
#include "stretches.cuh"

namespace epifuse::device {

template <class Kernel>
EPIFUSE_DEVICE void produce(const typename Kernel::Params& p) {
  Ring<Kernel> ring;
  for (typename Kernel::Scheduler scheduler; scheduler.has_tile(p); scheduler.advance()) {
    Kernel::Producer::fill(p, scheduler.tile(p), ring, [&] {
      if (scheduler.is_at_start()) wait_for_previous_kernel(Kernel::kLetsNextKernelStart);
    });
  }
  // The other block still arrives on this one's barriers: outlive its last arrival. Threads that copy outlive their
  // copies.
  constexpr bool kLingers = Kernel::kCluster > 1 || Kernel::Producer::kThreads > 1;
  for (int i = 0; kLingers && i < Kernel::kStages; ++i, ring.advance()) ring.await_empty();
}

template <class Kernel>
EPIFUSE_DEVICE void consume(const typename Kernel::Params& p, Place<Kernel> place) {
  Ring<Kernel> ring;
  Slots<Kernel> slots{.place = place};
  typename Kernel::Scheduler scheduler;
  Tile next{};
  // In ping-pong, every other tile is the other warpgroup's.
  const auto locate_next = [&](bool skips_one) {
    if (skips_one) {
      ring.skip(scheduler.steps(p));
      scheduler.advance();
    }
    if (scheduler.has_tile(p)) next = scheduler.tile(p);
  };
  locate_next(Kernel::kPingPong && place.warpgroup() == 1);
  wait_for_previous_kernel(Kernel::kLetsNextKernelStart);
  if (place.warpgroup() == 1) pass_turn(place);
  while (scheduler.has_tile(p)) {
    const Tile tile = next;
    scheduler.advance();
    open_counter(p, tile, place);
    Kernel::with_segment(p, tile, [&]<class Segment>(Segment) {
      const auto multiply = [&]<class Feed>(Sums<Kernel>& sums, const Feed& feed, auto prepare) {
        // A split of a tile does not know yet whether it will run the epilogue.
        Pacer<Kernel, Feed> pacer(slots, feed, tile.exists && tile.split_tile < 0 ? tile.steps : 0);
        const auto run = [&] {
          return Kernel::Multiplier::run(sums, tile.steps, ring, place, Subtotals<Kernel, Segment>{p, tile, place},
                                         pacer, [&] {
                                           prepare();
                                           locate_next(Kernel::kPingPong);
                                         });
        };
        if constexpr (GathersTogether<Kernel>) {
          if (!run()) return false;
        } else {
          run();
          if (!finishes_tile(p, tile, place, sums)) return false;
        }
        pacer.finish();
        return true;
      };
      Segment::run(p, tile, place, slots, multiply);
    });
  }
  slots.drain();
}

template <class Kernel>
EPIFUSE_DEVICE void run_gemm(const typename Kernel::Params& p) {
  constexpr int kConsumerWarps = 4 * Kernel::kWarpgroups;
  // The shuffle tells the compiler that a warp never diverges on this.
  const Place<Kernel> place{.lane = static_cast<int>(threadIdx.x % 32),
                            .warp = shuffle(static_cast<int>(threadIdx.x / 32), 0)};
  if (place.warp == 0 && place.lane < Kernel::kStages) {
    barrier_init(Ring<Kernel>::full(place.lane), Kernel::Producer::kArrivals);
    barrier_init(Ring<Kernel>::empty(place.lane), (Kernel::kPingPong ? 4 : kConsumerWarps) * Kernel::kCluster);
  }
  if (place.warp < kConsumerWarps) Slots<Kernel>{.place = place}.init();
  fence_barrier_init();
  if constexpr (Kernel::kCluster > 1) {
    sync_cluster();
  } else {
    sync_block();
  }

  if (place.warp >= kConsumerWarps) {
    if constexpr (Kernel::kWarpgroups > 1) shrink_registers<Kernel::kProducerRegisters>();
    if (threadIdx.x < 32 * kConsumerWarps + Kernel::Producer::kThreads) produce<Kernel>(p);
  } else {
    if constexpr (Kernel::kWarpgroups > 1) grow_registers<Kernel::kConsumerRegisters>();
    consume(p, place);
  }
}

}  // namespace epifuse::device

#endif
