// Adds up the parts of a tile whose K is split over several blocks. No block ever waits for another.
#ifndef EPIFUSE_SPLIT_K_CUH
#define EPIFUSE_SPLIT_K_CUH

#include "math.cuh"
#include "tiles.cuh"

namespace epifuse::device {

/// Counts one arrival, and says whether it was the last of `parts`.
///
/// The counter is in uninitialised workspace, and clearing it would cost a launch. So a count is believed only under
/// this 56-bit tag, which the last arrival removes again.
EPIFUSE_DEVICE bool arrive_last(u64* counter, u32 parts) {
  constexpr u64 kTag = 0xFFD3A6C1'7FB59E00;
  for (u64 seen = 0;;) {
    const u64 count = ((seen & ~u64{0xFF}) == kTag ? seen & 0xFF : 0) + 1;
    const u64 found = compare_and_swap(counter, seen, count == parts ? 0 : kTag | count);
    if (found == seen) return count == parts;
    seen = found;
  }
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
  fence_device();
  place.sync_team();
  const u32 verdict = shared_base() + Kernel::kVerdictsAt + 4 * place.team();
  if (place.team_thread() == 0) store_shared<u32>(verdict, arrive_last(p.part_counters + share, p.parts));
  place.sync_team();
  if (load_shared<u32>(verdict) == 0) return false;
  fence_device();

#pragma unroll
  for (int i = 0; i < Kernel::kSlabs * kPerSlab * 4; ++i) sums[i / (kPerSlab * 4)][i % (kPerSlab * 4)] = 0;
#pragma unroll 1
  for (u32 part = 0; has_rows && part < p.parts; ++part) {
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
