// Adds up the parts of a tile whose K is split over several blocks. No block ever waits for another.
#ifndef EPIFUSE_SPLIT_K_CUH
#define EPIFUSE_SPLIT_K_CUH

#include "math.cuh"
#include "tiles.cuh"

namespace epifuse::device {

/// A counter is in uninitialised workspace, and clearing it would cost a launch. So its low byte is a count only under
/// this 56-bit tag, which the first part to come sets and the last removes again.
constexpr u64 kCounterTag = 0xFFD3A6C1'7FB59E00;

EPIFUSE_DEVICE void open_counter(u64* counter) {
  const u64 found = compare_and_swap(counter, 0, kCounterTag);
  if (found != 0 && found >> 8 != kCounterTag >> 8) compare_and_swap(counter, found, kCounterTag);
}

/// Counts one arrival, and says whether it was the last of `parts`.
EPIFUSE_DEVICE bool arrive_last(u64* counter, u32 parts) {
  if (increment(counter) + 1 != kCounterTag + parts) return false;
  compare_and_swap(counter, kCounterTag + parts, 0);
  return true;
}

/// True for the team that arrives last, whose `sums` then hold all parts, added in the order of K.
template <class Kernel>
EPIFUSE_DEVICE bool gather_parts(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place,
                                 Sums<Kernel>& sums) {
  using Four = Packed<typename Kernel::Sum, 4>;
  constexpr int kPerSlab = Kernel::kTileColumns / 8;
  constexpr int kPerPart = Kernel::kSlabs * kPerSlab * kTeamThreads;
  const i64 share = tile.split * (Kernel::kPingPong ? 1 : Kernel::kTeams) + place.team_in_tile();
  Four* const parts = reinterpret_cast<Four*>(p.part_sums) + share * p.parts * kPerPart + place.team_thread();
  const bool has_rows = tile.row * Kernel::kTileRows + place.first_row(0) < p.rows;

  if (has_rows) {
    Four* const mine = parts + tile.part * kPerPart;
#pragma unroll
    for (int i = 0; i < Kernel::kSlabs * kPerSlab; ++i) {
      const auto* four = &sums[i / kPerSlab][i % kPerSlab * 4];
      mine[i * kTeamThreads] = {{four[0], four[1], four[2], four[3]}};
    }
  }
  if (place.team_thread() == 0) open_counter(p.part_counters + share);
  fence_device();
  place.sync_team();
  const u32 verdict = shared_base() + Kernel::kVerdictsAt + 4 * place.team();
  if (place.team_thread() == 0) store_shared<u32>(verdict, arrive_last(p.part_counters + share, p.parts));
  place.sync_team();
  if (load_shared<u32>(verdict) == 0) return false;
  fence_device();

  // Two parts give the same bits in either order, so then this team's own need not be read back. With more
  // than 64 sums, keeping them makes ptxas spill.
  const bool keeps_own = Kernel::kSlabs * kPerSlab <= 16 && p.parts == 2;
  if (!keeps_own) {
#pragma unroll
    for (int i = 0; i < Kernel::kSlabs * kPerSlab * 4; ++i) sums[i / (kPerSlab * 4)][i % (kPerSlab * 4)] = 0;
  }
  const u32 first = keeps_own ? 1 - tile.part : 0;
  const u32 end = keeps_own ? first + 1 : p.parts;
  // A small tile has registers to spare for reading several parts at once.
  constexpr int kAtOnce = Kernel::kSlabs * kPerSlab <= 8 ? 16 / (Kernel::kSlabs * kPerSlab) : 1;
#pragma unroll kAtOnce
  for (u32 part = first; has_rows && part < end; ++part) {
    const Four* const theirs = parts + part * kPerPart;
#pragma unroll
    for (int i = 0; i < Kernel::kSlabs * kPerSlab; ++i) {
      const Four four = load_coherent(theirs + i * kTeamThreads);
      auto* const own = &sums[i / kPerSlab][i % kPerSlab * 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) own[j] = add(own[j], four.at[j]);
    }
  }
  return true;
}

/// Whether this team runs the tile's epilogue, once its main loop is over.
template <class Kernel>
EPIFUSE_DEVICE bool finishes_tile(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place,
                                  Sums<Kernel>& sums) {
  if (!tile.exists) return false;
  if constexpr (Kernel::kSplitsK) return tile.split < 0 || gather_parts(p, tile, place, sums);
  return true;
}

}  // namespace epifuse::device

#endif
