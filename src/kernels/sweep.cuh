// The small kernel that finishes reductions, and computes whatever else lies outside the tiles.
#ifndef EPIFUSE_SWEEP_CUH
#define EPIFUSE_SWEEP_CUH

#include "reduce.cuh"

namespace epifuse::device {

constexpr int kSweepThreads = 256;

/// A block computes `kSweepThreads / helpers` neighbouring elements, with `helpers` threads, a power of two, for each.
struct SweepThread {
  /// In range even if this thread has nothing to store.
  i64 element;
  bool stores;
  u32 helper;
  u32 helpers;

  EPIFUSE_DEVICE SweepThread(u32 block, i64 elements, u32 helpers) : helpers(helpers) {
    const u32 per_block = kSweepThreads / helpers;
    element = i64{block} * per_block + threadIdx.x % per_block;
    helper = threadIdx.x / per_block;
    stores = helper == 0 && element < elements;
    element = element < elements ? element : elements - 1;
  }

  /// Reduces `value(0)` to `value(count - 1)`. The whole block calls it, and helper 0 gets the result.
  template <class Reducer, class Value>
  EPIFUSE_DEVICE auto reduce(i64 count, Value value) const {
    Reducer reducer;
    // A round's reads are in flight together, since most sweeps take as long as their rounds. ptxas would wait for
    // each in turn if the loop's bounds differed between threads, or if it aimed at 32 registers.
    constexpr int kRound = 8;
#pragma unroll 1
    for (i64 round = 0; round < count; round += kRound * helpers) {
      const i64 first = round + helper;
      decltype(value(first)) addends[kRound] = {};
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (first + i * helpers < count) addends[i] = value(first + i * helpers);
      }
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (first + i * helpers < count) reducer.add(addends[i]);
      }
    }

    const u32 own = shared_base() + threadIdx.x * sizeof(Reducer);
    for (u32 half = kSweepThreads / 2; half * helpers >= kSweepThreads; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) store_shared(own, reducer);
      sync_block();
      if (threadIdx.x < half) reducer.merge(load_shared<Reducer>(own + half * sizeof(Reducer)));
    }
    sync_block();
    return reducer.result();
  }
};

}  // namespace epifuse::device

#endif
