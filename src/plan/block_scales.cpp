#include "plan/block_scales.h"

#include <algorithm>
#include <numeric>

#include "ir/types.h"

namespace epifuse {
namespace {

/// A thread holds two of each 8 columns, so a shorter run would not be the same for all of a warp.
constexpr int kShortestRun = 8;
/// The 128-byte swizzle repeats after this many bytes, so each stage must start on a multiple.
constexpr int kStageAlignment = 1024;

/// `column` counts from the start of its B.
int longest_run(const Segment& segment, const AxisLayout& axis, const Affine& column, int tap_columns) {
  const BoxDim dim = coalesce(segment.digits, axis, column);
  const std::int64_t stride = std::max<std::int64_t>(dim.stride, 1);
  std::int64_t unit = kScaleBlock;
  for (const AffineTerm& term : column.terms) {
    if (!dim.position.uses(term.variable)) unit = std::gcd(unit, term.step);
  }
  for (int run = kScaleBlock; run >= kShortestRun; run /= 2) {
    const std::int64_t span = run * stride;
    if (tap_columns % run == 0 && dim.box_divisor % run == 0 && unit % span == 0 && column.offset % span < stride)
      return run;
  }
  return 1;
}

}  // namespace

int columns_in_a_run(const Analysis& analysis, const TileShape& tile) {
  const Product& product = analysis.problem->product;
  for (const Stretch& stretch : product.stretches) {
    for (int block = 0; stretch.scales && block < product.blocks(); ++block) {
      const std::optional<Factor>& scales = stretch.scales->b[block];
      if (scales && lines_per_scale(scales->shape, product.block_width(block)) == 1) return 1;
    }
  }
  int run = std::gcd(kScaleBlock, tile.columns);
  for (const GemmLayout& layout : analysis.gemms) {
    for (std::size_t i = 0; i < layout.columns.size(); ++i) {
      const Segment& segment = layout.lowered->segments[i];
      for (const Affine& tap : segment.taps) {
        const Affine column = tap + -product.block_starts[product.block_at(tap.offset)];
        run = std::min(run, longest_run(segment, layout.columns[i], column, tap_width(layout, i, tile.columns)));
      }
    }
  }
  return run;
}

int stage_scale_bytes(const Analysis& analysis, const TileShape& tile) {
  if (!analysis.main_loop->scales_blocks || !analysis.skeleton().is_warp_specialised) return 0;
  const std::int64_t scales = tile.rows() + tile.columns / columns_in_a_run(analysis, tile);
  return static_cast<int>(round_up(scales * bytes_of(DType::Float32), kStageAlignment));
}

}  // namespace epifuse
