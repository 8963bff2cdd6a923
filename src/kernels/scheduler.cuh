// Which tiles a block computes. plan/schedule.h explains the parameters.
#ifndef EPIFUSE_SCHEDULER_CUH
#define EPIFUSE_SCHEDULER_CUH

#include "tiles.cuh"

namespace epifuse::device {

/// The steps of work item `item`. Those from `p.whole_items` on each take a split of the K of
/// one of `p.split_items` clusters of tiles.
template <class Kernel>
EPIFUSE_DEVICE Tile share_of_k(const typename Kernel::Params& p, u32 item) {
  if (!Kernel::kSplitsK || item < p.whole_items) return {.first_k = 0, .steps = p.steps, .split_tile = -1};
  // Neighbours take the same split of neighbouring tiles, so that L2 can serve their reads as one.
  const u32 split = (item - p.whole_items) / p.split_items;
  const u32 first_step = split * p.steps / p.splits;
  return {.first_k = first_step * Kernel::kStepK,
          .steps = (split + 1) * p.steps / p.splits - first_step,
          .split_tile = static_cast<int>((item - p.whole_items) % p.split_items),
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

/// One thread's walk through its block's work items: clusters take them in turn. The producer and each consumer walk
/// on their own, and so must find the same tiles.
template <class Kernel>
struct StaticScheduler {
  using Params = typename Kernel::Params;

  u32 item = blockIdx.x / Kernel::kCluster;

  EPIFUSE_DEVICE static u32 clusters() { return gridDim.x / Kernel::kCluster; }

  EPIFUSE_DEVICE bool has_tile(const Params& p) const { return item < p.items; }
  EPIFUSE_DEVICE bool is_at_start() const { return item < clusters(); }
  EPIFUSE_DEVICE Tile tile(const Params& p) const {
    return locate_tile<Kernel>(p, item, blockIdx.x % Kernel::kCluster);
  }
  /// The tile's steps, without the cost of locating it. It may be asked past the last tile.
  EPIFUSE_DEVICE u32 steps(const Params& p) const { return share_of_k<Kernel>(p, item).steps; }
  EPIFUSE_DEVICE void advance() { item += clusters(); }

  /// Where TMA finds the tile's step at element `k` of a stretch.
  EPIFUSE_DEVICE static StepOrigin step_origin(const Tile&, int k) { return {k, 0}; }
};

}  // namespace epifuse::device

#endif
