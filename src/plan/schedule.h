// The tiles of one GEMM kernel, and the order in which its blocks take them. kernels/tiles.cuh walks it.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/configs.h"

namespace epifuse {

struct Schedule {
  /// In one batch, and over all segments. With ragged rows, these and `items` are what even groups would need.
  std::int64_t row_tiles = 0;
  std::int64_t column_tiles = 0;
  /// Where each segment's tiles start, and last `column_tiles`.
  std::vector<std::int64_t> segment_starts;
  /// The rows of clusters in one batch.
  std::int64_t cluster_rows = 0;
  /// What no offsets can make `row_tiles` exceed.
  std::int64_t most_row_tiles = 0;

  /// The raster: clusters are walked in supertiles, `supertile_width` of the `raster_extent` rows (or else columns) at
  /// a time.
  bool supertiles_of_rows = true;
  std::int64_t raster_extent = 0;
  std::int64_t supertile_width = 0;
  std::int64_t supertile_length = 0;
  /// A stripe is the steps along a supertile that come before each step across it.
  std::int64_t stripe_length = 1;
  /// How many clusters in a row read the same tile of an operand, and whether that is A.
  std::int64_t neighbours = 1;
  bool neighbours_share_a = false;

  /// Whether the epilogue's tensors should leave L2 first, lest they push out the supertile.
  bool epilogue_streams = false;
  /// The same for a B that is read just once: whether it is too large for the next call to find it there.
  bool b_streams = false;

  /// Each of the first `whole_items` is a cluster's tiles, and each later one a split of their K.
  std::int64_t items = 0;
  std::int64_t whole_items = 0;
  /// The clusters that can run at once.
  std::int64_t workers = 0;
  /// An estimate of what is read of A and B from memory, rather than from L2.
  double operand_bytes = 0;
  /// A's size over that of both operands.
  double share_of_a = 0;
};

/// Whether the loads of B carry a cache policy, which only a tile that has all of the rows can afford. It keeps the
/// rest of a decoding step in L2. 4-bit codes are read so slowly that half of each promoted line would leave before its
/// turn.
bool has_policy_for_b(const Analysis& analysis, const GemmLayout& layout, const Config& config);

Schedule make_schedule(const Analysis& analysis, const GemmLayout& layout, const Config& config);

}  // namespace epifuse
