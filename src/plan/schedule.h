// The tiles of one GEMM kernel, and the order in which its blocks take them. kernels/tiles.cuh walks it.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/configs.h"

namespace epifuse {

struct Schedule {
  /// In one batch, and over all segments.
  std::int64_t row_tiles = 0;
  std::int64_t column_tiles = 0;
  /// Where each segment's tiles start, and last `column_tiles`.
  std::vector<std::int64_t> segment_starts;
  /// The rows of clusters in one batch.
  std::int64_t cluster_rows = 0;

  /// Clusters are walked in bands, `band_width` of the `banded_extent` rows (or else columns) at a time.
  bool bands_of_rows = true;
  std::int64_t banded_extent = 0;
  std::int64_t band_width = 0;
  std::int64_t band_length = 0;
  /// Within a band, this many steps along it come before each step across.
  std::int64_t run_length = 1;
  /// How many clusters in a row read the same lines, and whether those are A's.
  std::int64_t neighbours = 1;
  bool neighbours_share_a = false;

  /// Whether the epilogue's tensors should leave L2 first, lest they push out the band.
  bool epilogue_streams = false;

  /// Each of the first `whole_items` is a cluster's tiles, and each later one a part of their K.
  std::int64_t items = 0;
  std::int64_t whole_items = 0;
  /// The clusters that can run at once.
  std::int64_t workers = 0;
  /// An estimate of what is read of A and B from memory, rather than from L2.
  double operand_bytes = 0;
  /// A's size over that of both operands.
  double share_of_a = 0;
};

Schedule make_schedule(const Survey& survey, const PassSurvey& pass, const Config& config);

}  // namespace epifuse
