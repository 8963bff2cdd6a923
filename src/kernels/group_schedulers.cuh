// Which tiles a block computes in a grouped product. The offsets are read on the device, so one launch serves them all.
#ifndef EPIFUSE_GROUP_SCHEDULERS_CUH
#define EPIFUSE_GROUP_SCHEDULERS_CUH

#include "groups.cuh"
#include "math.cuh"
#include "scheduler.cuh"

namespace epifuse::device {

/// Takes the tiles of the bands that `list_tiles` wrote. A supertile goes column by column, so each part of a group's B
/// is read from memory once for it, and an empty group's not at all.
template <class Kernel>
struct RaggedRowsScheduler : StaticScheduler<Kernel> {
  using Params = typename Kernel::Params;

  EPIFUSE_DEVICE RaggedRowsScheduler() { wait_for_previous_kernel(Kernel::kLetsNextKernelStart); }

  EPIFUSE_DEVICE bool has_tile(const Params& p) const { return this->item < *p.item_count; }

  EPIFUSE_DEVICE Tile tile(const Params& p) const {
    static_assert(Kernel::kCluster == 1);
    constexpr u32 kHeight = Kernel::kLoadedRows;
    const Band band = p.bands[this->item / p.column_tiles];
    const u32 width = smaller(p.supertile_width, maximum(1U, (band.end - band.start + kHeight - 1) / kHeight));
    const u32 within = this->item - band.first * p.column_tiles;
    const u32 row = within % width;
    // Rows past the last group need just one step of zeros, if there are no stretches to count.
    const bool is_zero = Kernel::Stretches::kCount == 1 && band.group == p.groups;
    const u32 start = band.start + row * kHeight;
    return {.row = band.first + row,
            .column = within / width,
            .exists = true,
            .steps = is_zero ? 1 : p.steps,
            .split_tile = -1,
            .group = band.group,
            .start = start,
            .end = kHeight < Kernel::kTileRows ? smaller(band.end, start + kHeight) : band.end};
  }

  EPIFUSE_DEVICE u32 steps(const Params& p) const { return has_tile(p) ? tile(p).steps : 0; }
};

/// The origin of a store of 16 rows from `row` on, of which `left` may be written, in a map that clips at group ends.
EPIFUSE_DEVICE BoxOrigin clipped_to_group(int x, u32 row, u32 left) {
  const int rows = smaller(left, 16);
  return {x, 16 - rows, static_cast<int>(row) + rows};
}

/// Each batch is a group of K. An empty one takes a step of zeros, so that its sums are zero too.
template <class Kernel>
struct RaggedKScheduler : StaticScheduler<Kernel> {
  using Params = typename Kernel::Params;

  EPIFUSE_DEVICE RaggedKScheduler() { wait_for_previous_kernel(Kernel::kLetsNextKernelStart); }

  EPIFUSE_DEVICE Tile tile(const Params& p) const {
    Tile tile = StaticScheduler<Kernel>::tile(p);
    const auto [start, end] = range_of_group(p, tile.batch);
    tile.start = start;
    tile.end = end;
    tile.steps = maximum(1U, (end - start + Kernel::kStepK - 1) / Kernel::kStepK);
    return tile;
  }

  EPIFUSE_DEVICE u32 steps(const Params& p) const { return this->has_tile(p) ? tile(p).steps : 0; }

  /// The maps clip at group ends. A short last step has its zeros first, in both operands alike.
  EPIFUSE_DEVICE static StepOrigin step_origin(const Tile& tile, int k) {
    return {minimum(0, static_cast<int>(tile.end - tile.start) - k - Kernel::kStepK), static_cast<u32>(k)};
  }
};

}  // namespace epifuse::device

#endif
