// Block-scaled fp8: each 128 of K is summed by itself, and added to the total times a scale of its row and one of its
// column. A run is `Stretches::kRunColumns` neighbouring columns of a tile that have the same scales.
#ifndef EPIFUSE_BLOCK_SCALES_CUH
#define EPIFUSE_BLOCK_SCALES_CUH

#include "fragment.cuh"
#include "math.cuh"

namespace epifuse::device {

constexpr int kScaleBlock = 128;

/// The scales of one row or column, for each block of K. Those that do not exist are zero, and are not read.
struct ScaleLine {
  const float* first;
  i64 stride;
  bool exists;

  EPIFUSE_DEVICE const float* at(u32 block) const { return first + block * stride; }
};

/// The first column of the run that holds register `i` of a thread's sums.
template <class Kernel>
EPIFUSE_DEVICE int run_start(int lane, int i) {
  constexpr int kRun = Kernel::Stretches::kRunColumns;
  return i / 4 * 8 / kRun * kRun + (kRun == 1 ? lane % 4 * 2 + i % 2 : 0);
}

/// A Hopper stage holds, after its A and its B, the scale of each row and then of each run.
template <class Kernel>
EPIFUSE_DEVICE u32 scale_in_stage(u32 b, int index) {
  return b + Kernel::kTileColumns * kSwizzleBytes + index * sizeof(float);
}

/// Adds one block's `fresh` sums to `sums`, with scales from global memory.
template <class Kernel, class Segment>
EPIFUSE_DEVICE void add_scaled_block(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place,
                                     int stretch, u32 block, const Sums<Kernel>& fresh, Sums<Kernel>& sums) {
  const auto load = [&](const ScaleLine& line) { return load_if(line.exists, line.at(block)); };
#pragma unroll
  for (int atom = 0; atom < Kernel::kAtoms; ++atom) {
#pragma unroll
    for (int i = 0; i < Kernel::kTileColumns / 2; ++i) {
      const int row = place.first_row(atom) + fragment_row(place.lane, own_row(i));
      const float scale = load(Kernel::Stretches::row_scales(p, tile, stretch, row)) *
                          load(Segment::column_scales(p, tile, stretch, run_start<Kernel>(place.lane, i)));
      sums[atom][i] = fma(fresh[atom][i], scale, sums[atom][i]);
    }
  }
}

}  // namespace epifuse::device

#endif
