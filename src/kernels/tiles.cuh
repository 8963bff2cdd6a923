// Which tiles a block computes, and which cells of a tile a warp holds.
//
// A kernel is a generated class. These headers read its constants, which plan/plan.h explains, and its `Params`.
#ifndef EPIFUSE_TILES_CUH
#define EPIFUSE_TILES_CUH

#include "ptx.cuh"

namespace epifuse::device {

/// One step of a main loop covers this much of K.
constexpr int kStepBytes = 128;
constexpr int kWarpgroupThreads = 128;
/// An atom is the rows of one wgmma. Each of a warpgroup's four warps holds 16 rows of each of its atoms.
constexpr int kAtomRows = 64;

EPIFUSE_DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }

struct Tile {
  u32 batch;
  u32 row;     // in tiles, within the batch
  u32 column;  // in tiles, over all segments
  /// False for a tile past the edge that only keeps its cluster whole.
  bool exists;
  u32 first_step;
  u32 steps;
  /// If K is split: this tile's place among the split ones, and which split of K this is. Otherwise `split_tile` is -1.
  int split_tile;
  u32 split;
};

/// The steps of work item `item`. Those from `p.whole_items` on each take a split of K.
template <class Kernel>
EPIFUSE_DEVICE Tile share_of_k(const typename Kernel::Params& p, u32 item) {
  if (!Kernel::kSplitsK || item < p.whole_items) return {.first_step = 0, .steps = p.steps, .split_tile = -1};
  const u32 split = (item - p.whole_items) % p.splits;
  const u32 first_step = split * p.steps / p.splits;
  return {.first_step = first_step,
          .steps = (split + 1) * p.steps / p.splits - first_step,
          .split_tile = static_cast<int>((item - p.whole_items) / p.splits),
          .split = split};
}

/// Work item `item`, for block `rank` of its cluster. Items walk supertiles of clusters, so that one operand's
/// supertile stays in L2 while the other operand streams past. Its divisions take some 400 clocks.
template <class Kernel>
EPIFUSE_DEVICE Tile locate_tile(const typename Kernel::Params& p, u32 item, u32 rank) {
  Tile tile = share_of_k<Kernel>(p, item);
  if (tile.split_tile >= 0) {
    item = p.whole_items + tile.split_tile;
    tile.split_tile = tile.split_tile * Kernel::kCluster + rank;
  }
  const u32 supertile = item / (p.supertile_width * p.supertile_length);
  const u32 within = item % (p.supertile_width * p.supertile_length);
  const u32 width = smaller(p.supertile_width, p.raster_extent - supertile * p.supertile_width);
  const u32 stripe_start = within / (width * p.stripe_length) * p.stripe_length;
  const u32 stripe_length = smaller(p.stripe_length, p.supertile_length - stripe_start);
  const u32 in_stripes = within - stripe_start * width;
  const u32 across = supertile * p.supertile_width + in_stripes / stripe_length;
  const u32 forwards = stripe_start + in_stripes % stripe_length;
  // Odd supertiles run backwards, and so start on what the supertile before left in L2.
  const u32 along = supertile % 2 == 0 ? forwards : p.supertile_length - 1 - forwards;
  const u32 row = p.supertiles_of_rows ? across : along;
  const u32 column = p.supertiles_of_rows ? along : across;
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
  int warp;  // over all warpgroups

  EPIFUSE_DEVICE int warpgroup() const { return warp / 4; }
  EPIFUSE_DEVICE int warpgroup_thread() const { return warp % 4 * 32 + lane; }
  /// The same, counting only the warpgroups that share this tile.
  EPIFUSE_DEVICE int warpgroup_in_tile() const { return Kernel::kPingPong ? 0 : warpgroup(); }
  EPIFUSE_DEVICE int warp_in_tile() const { return warpgroup_in_tile() * 4 + warp % 4; }
  /// The first of this warp's 16 rows in an atom, counted from the top of the tile.
  EPIFUSE_DEVICE int first_row(int atom) const {
    return (warpgroup_in_tile() * Kernel::kAtoms + atom) * kAtomRows + warp % 4 * 16;
  }
  EPIFUSE_DEVICE void sync_warpgroup() const { sync_named(3 + warpgroup(), kWarpgroupThreads); }
};

/// A thread's share of a tile of the product. Register i of an atom is in row `lane / 4 + 8 * (i / 2 % 2)` of the
/// warp's 16, and in column `8 * (i / 4) + 2 * (lane % 4) + i % 2`.
template <class Kernel>
using Sums = typename Kernel::Sum[Kernel::kAtoms][Kernel::kTileColumns / 2];

/// A box of A's rows or B's columns, as TMA finds it.
struct MappedBox {
  const TensorMap* map;
  int first;
  int outer;
};

/// The same, for plain accesses. `stride` counts the bytes from one m or n to the next if the operand is K-major, and
/// else from one k to the next; it and `first` are multiples of 16. Only `count` of M or N, at least one, may be read.
struct PlainBox {
  const char* first;
  i64 stride;
  u32 count;
};

}  // namespace epifuse::device

#endif
