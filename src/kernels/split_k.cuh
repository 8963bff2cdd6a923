// Adds up the splits of a tile whose K is split over several blocks. No block ever waits for another.
#ifndef EPIFUSE_SPLIT_K_CUH
#define EPIFUSE_SPLIT_K_CUH

#include "math.cuh"
#include "tiles.cuh"

namespace epifuse::device {

/// A counter is in uninitialised workspace, and clearing it would cost a launch. So its low byte is a count only under
/// this 56-bit tag, which the first split to come sets and the last removes again.
constexpr u64 kCounterTag = 0xFFD3A6C1'7FB59E00;

/// A multiplier may add up the splits itself, by `gather_splits_together`. A tile then has just its first counter.
template <class Kernel>
concept GathersTogether = Kernel::Multiplier::kGathersSplits;

/// Which of the split tiles' warpgroups this is. Each has a counter, and room for its sums of every split.
template <class Kernel>
EPIFUSE_DEVICE i64 split_share(const Tile& tile, Place<Kernel> place) {
  return tile.split_tile * (Kernel::kPingPong ? 1 : Kernel::kWarpgroups) + place.warpgroup_in_tile();
}

/// Called before a tile's main loop, so that the trips to the counter overlap the wait for its first stage.
template <class Kernel>
EPIFUSE_DEVICE void open_counter(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place) {
  if constexpr (Kernel::kSplitsK) {
    const bool has_counter = !GathersTogether<Kernel> || place.warpgroup() == 0;
    if (tile.exists && tile.split_tile >= 0 && has_counter && place.warpgroup_thread() == 0) {
      u64* const counter = p.split_counters + split_share(tile, place);
      const u64 found = compare_and_swap(counter, 0, kCounterTag);
      if (found != 0 && found >> 8 != kCounterTag >> 8) compare_and_swap(counter, found, kCounterTag);
    }
    sync_warp();
  }
}

/// Counts one arrival, and says whether it was the last of `splits`.
EPIFUSE_DEVICE bool arrive_last(u64* counter, u32 splits) {
  if (increment(counter) + 1 != kCounterTag + splits) return false;
  compare_and_swap(counter, kCounterTag + splits, 0);
  return true;
}

/// True for the warpgroup that arrives last, whose `sums` then hold all splits, added in the order of K.
template <class Kernel>
EPIFUSE_DEVICE bool gather_splits(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place,
                                  Sums<Kernel>& sums) {
  using Four = Packed<typename Kernel::Sum, 4>;
  constexpr int kPerAtom = Kernel::kTileColumns / 8;
  constexpr int kPerSplit = Kernel::kAtoms * kPerAtom * kWarpgroupThreads;
  const i64 share = split_share(tile, place);
  Four* const splits = reinterpret_cast<Four*>(p.split_sums) + share * p.splits * kPerSplit + place.warpgroup_thread();
  const bool has_rows = tile.row * Kernel::kTileRows + place.first_row(0) < p.rows;

  if (has_rows) {
    Four* const mine = splits + tile.split * kPerSplit;
#pragma unroll
    for (int i = 0; i < Kernel::kAtoms * kPerAtom; ++i) {
      const auto* four = &sums[i / kPerAtom][i % kPerAtom * 4];
      mine[i * kWarpgroupThreads] = {{four[0], four[1], four[2], four[3]}};
    }
  }
  // The barriers extend the one thread's release and acquire to the whole warpgroup.
  place.sync_warpgroup();
  const u32 verdict = shared_base() + Kernel::kVerdictsAt + 4 * place.warpgroup();
  if (place.warpgroup_thread() == 0) store_shared<u32>(verdict, arrive_last(p.split_counters + share, p.splits));
  place.sync_warpgroup();
  if (load_shared<u32>(verdict) == 0) return false;

  // Two splits give the same bits in either order, so then this warpgroup's own need not be read back. With more
  // than 64 sums, keeping them makes ptxas spill.
  const bool keeps_own = Kernel::kAtoms * kPerAtom <= 16 && p.splits == 2;
  if (!keeps_own) clear(sums);
  const u32 first = keeps_own ? 1 - tile.split : 0;
  const u32 end = keeps_own ? first + 1 : p.splits;
  // A small tile has registers to spare for reading several splits at once.
  constexpr int kAtOnce = Kernel::kAtoms * kPerAtom <= 8 ? 16 / (Kernel::kAtoms * kPerAtom) : 1;
#pragma unroll kAtOnce
  for (u32 split = first; has_rows && split < end; ++split) {
    const Four* const theirs = splits + split * kPerSplit;
#pragma unroll
    for (int i = 0; i < Kernel::kAtoms * kPerAtom; ++i) {
      const Four four = load_coherent(theirs + i * kWarpgroupThreads);
      auto* const own = &sums[i / kPerAtom][i % kPerAtom * 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) own[j] = add(own[j], four.at[j]);
    }
  }
  return true;
}

/// The same for all the warpgroups of a tile together, and sums in any layout. Swapped sums of a few rows are a few
/// registers of every thread, so that one trip to L2 fetches all splits.
template <class Kernel, int kParts, int kCount>
EPIFUSE_DEVICE bool gather_splits_together(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place,
                                           float (&sums)[kParts][kCount]) {
  using Four = Packed<float, 4>;
  constexpr int kFours = kParts * kCount / 4;
  constexpr int kThreads = Kernel::kWarpgroups * kWarpgroupThreads;
  const i64 share = tile.split_tile * Kernel::kWarpgroups;
  Four* const splits =
      reinterpret_cast<Four*>(p.split_sums) + tile.split_tile * p.splits * i64{kFours * kThreads} + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    const float* const four = &sums[4 * i / kCount][4 * i % kCount];
    splits[(tile.split * kFours + i) * kThreads] = {{four[0], four[1], four[2], four[3]}};
  }
  const u32 verdict = shared_base() + Kernel::kVerdictsAt;
  sync_named(1, kThreads);
  if (threadIdx.x == 0) store_shared<u32>(verdict, arrive_last(p.split_counters + share, p.splits));
  sync_named(1, kThreads);
  if (load_shared<u32>(verdict) == 0) return false;

  clear(sums);
  constexpr int kAtOnce = kFours < 8 ? 8 / kFours : 1;
#pragma unroll 1
  for (u32 first = 0; first < p.splits; first += kAtOnce) {
#pragma unroll
    for (int i = 0; i < kAtOnce * kFours; ++i) {
      // Past the last split it reads that one again, which keeps the loads free of branches.
      const u32 split = first + i / kFours;
      const Four four = load_coherent(splits + (smaller(split, p.splits - 1) * kFours + i % kFours) * kThreads);
      float* const own = &sums[i % kFours * 4 / kCount][i % kFours * 4 % kCount];
#pragma unroll
      for (int j = 0; j < 4; ++j) own[j] += kAtOnce == 1 || split < p.splits ? four.at[j] : 0;
    }
  }
  return true;
}

/// Whether this warpgroup runs the tile's epilogue, once its main loop is over.
template <class Kernel>
EPIFUSE_DEVICE bool finishes_tile(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place,
                                  Sums<Kernel>& sums) {
  if (!tile.exists) return false;
  if constexpr (Kernel::kSplitsK) return tile.split_tile < 0 || gather_splits(p, tile, place, sums);
  return true;
}

}  // namespace epifuse::device

#endif
