// Every size and offset of a call's kernels, computed once for both the printer and the launcher.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "plan/schedule.h"
#include "plan/staging.h"

namespace epifuse {

/// In bytes, from the start of a block's shared memory, where the ring is.
struct SharedLayout {
  int slots_at = 0;
  int transposing_at = 0;
  int vectors_at = 0;
  int ring_barriers_at = 0;
  int slot_barriers_at = 0;
  /// Where a warpgroup learns whether it finishes a split tile.
  int verdicts_at = 0;
  int bytes = 0;
};

struct GemmPlan {
  const GemmLayout* layout = nullptr;
  Schedule schedule;
  StagingPlan staging;
  BoxCut a_boxes;
  /// For each segment.
  std::vector<BoxCut> b_boxes;
  SharedLayout shared;
  int threads = 0;
  int blocks = 0;
  /// For each thread, once the producer has handed over what it does not need.
  int producer_registers = 0;
  int consumer_registers = 0;
  /// For split K, in the workspace.
  Address split_sums;
  Address split_counters;
  /// For ragged rows, in the workspace: the count of work items, and a Band for each row of clusters.
  Address item_count;
  Address bands;
};

/// A partial's slot is `first` + `digits` + `row_step` for each warp's rows above + 1 for each tile to the left.
struct SlotNumbering {
  std::int64_t first = 0;
  Affine digits;
  std::int64_t row_step = 0;
};

/// It points into the Analysis that it was made from.
struct Plan {
  const Analysis* analysis = nullptr;
  Config config;
  std::vector<GemmPlan> gemms;
  std::map<const Partial*, SlotNumbering> numberings;
  /// For each temporary. One that holds no partials has one slot.
  std::vector<std::int64_t> slot_counts;
  std::vector<std::int64_t> workspace_offsets;
  std::int64_t workspace_bytes = 0;

  /// Element `offset` of a buffer, as the launcher can find it.
  [[nodiscard]] Address locate(Buffer buffer, DType dtype, std::int64_t offset) const;
};

Plan make_plan(const Analysis& analysis, const Config& config);

/// The threads that share each of a sweep's elements.
int sweep_helpers(const Plan& plan, const Sweep& sweep);
/// How far a Loop cell counts.
std::int64_t loop_count(const Plan& plan, const Cell& loop);

}  // namespace epifuse
