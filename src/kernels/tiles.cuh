// Which tiles a block computes, and which part of a tile a warp holds.
//
// A kernel is a generated class. These headers read its constants, which plan/plan.h explains, and its `Params`.
#ifndef EPIFUSE_TILES_CUH
#define EPIFUSE_TILES_CUH

#include "ptx.cuh"

namespace epifuse::device {

/// One step of a main loop covers this much of K.
constexpr int kStepBytes = 128;
/// A team is four warps. Each holds 16 rows of every slab that the team owns.
constexpr int kTeamThreads = 128;
constexpr int kSlabRows = 64;

EPIFUSE_DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }

struct Tile {
  u32 batch;
  u32 row;     // in tiles, within the batch
  u32 column;  // in tiles, over all segments
  /// False for a tile past the edge that only keeps its cluster whole.
  bool exists;
  u32 first_step;
  u32 steps;
  /// If K is split: this tile's place among the split ones, and which part of K this is. Otherwise `split` is -1.
  int split;
  u32 part;
};

/// The steps of work item `item`. Those from `p.whole_items` on each take a part of K.
template <class Kernel>
EPIFUSE_DEVICE Tile share_of_k(const typename Kernel::Params& p, u32 item) {
  if (!Kernel::kSplitsK || item < p.whole_items) return {.first_step = 0, .steps = p.steps, .split = -1};
  const u32 part = (item - p.whole_items) % p.parts;
  const u32 first_step = part * p.steps / p.parts;
  return {.first_step = first_step,
          .steps = (part + 1) * p.steps / p.parts - first_step,
          .split = static_cast<int>((item - p.whole_items) / p.parts),
          .part = part};
}

/// Work item `item`, for block `rank` of its cluster. Items walk bands of clusters, so that one operand's band stays in
/// L2 while the other operand streams past. Its divisions take some 400 clocks.
template <class Kernel>
EPIFUSE_DEVICE Tile locate_tile(const typename Kernel::Params& p, u32 item, u32 rank) {
  Tile tile = share_of_k<Kernel>(p, item);
  if (tile.split >= 0) {
    item = p.whole_items + tile.split;
    tile.split = tile.split * Kernel::kCluster + rank;
  }
  const u32 band = item / (p.band_width * p.band_length);
  const u32 within = item % (p.band_width * p.band_length);
  const u32 width = smaller(p.band_width, p.banded_extent - band * p.band_width);
  const u32 run_start = within / (width * p.run_length) * p.run_length;
  const u32 run_length = smaller(p.run_length, p.band_length - run_start);
  const u32 in_runs = within - run_start * width;
  const u32 across = band * p.band_width + in_runs / run_length;
  const u32 forwards = run_start + in_runs % run_length;
  // Odd bands run backwards, and so start on what the band before left in L2.
  const u32 along = band % 2 == 0 ? forwards : p.band_length - 1 - forwards;
  const u32 row = p.bands_of_rows ? across : along;
  const u32 column = p.bands_of_rows ? along : across;
  tile.batch = Kernel::kBatched ? row / p.cluster_rows : 0;
  tile.row = (row - tile.batch * p.cluster_rows) * Kernel::kClusterRows + rank % Kernel::kClusterRows;
  tile.column = column * Kernel::kClusterColumns + rank / Kernel::kClusterRows;
  tile.exists = Kernel::kCluster == 1 || (tile.row < p.row_tiles && tile.column < p.column_tiles);
  return tile;
}

/// A thread's place among those that multiply.
template <class Kernel>
struct Place {
  int lane;
  int warp;  // over all teams

  EPIFUSE_DEVICE int team() const { return warp / 4; }
  EPIFUSE_DEVICE int team_thread() const { return warp % 4 * 32 + lane; }
  /// The same, counting only the teams that share this tile.
  EPIFUSE_DEVICE int team_in_tile() const { return Kernel::kPingPong ? 0 : team(); }
  EPIFUSE_DEVICE int warp_in_tile() const { return team_in_tile() * 4 + warp % 4; }
  /// The first of this warp's 16 rows in a slab, counted from the top of the tile.
  EPIFUSE_DEVICE int first_row(int slab) const {
    return (team_in_tile() * Kernel::kSlabs + slab) * kSlabRows + warp % 4 * 16;
  }
  EPIFUSE_DEVICE void sync_team() const { sync_named(3 + team(), kTeamThreads); }
};

/// A thread's share of a tile of the product. Register i of a slab is in row `lane / 4 + 8 * (i / 2 % 2)` of the warp's
/// 16, and in column `8 * (i / 4) + 2 * (lane % 4) + i % 2`.
template <class Kernel>
using Sums = typename Kernel::Sum[Kernel::kSlabs][Kernel::kTileColumns / 2];

/// A run of an operand's lines, which are A's rows or B's columns, as TMA finds it.
struct MappedLines {
  const TensorMap* map;
  int first;
  int outer;
};

/// The same, for plain accesses. `stride` counts the bytes from one line to the next if the operand is K-major, and
/// else from one k to the next; it and `first` are multiples of 16. Only `count` lines, at least one, may be read.
struct PlainLines {
  const char* first;
  i64 stride;
  u32 count;
};

}  // namespace epifuse::device

#endif
