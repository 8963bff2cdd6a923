#include "plan/plan.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "epifuse/error.h"
#include "ir/types.h"

namespace epifuse {
namespace {

constexpr int kWorkspaceAlignment = 256;
constexpr int kWarpgroupThreads = 32 * kWarpgroupWarps;

SharedLayout lay_out_shared(const Analysis& analysis, const Config& config, const StagingPlan& staging) {
  SharedLayout shared;
  const int ring = config.stages * config.stage_bytes;
  shared.slots_at = analysis.skeleton().is_warp_specialised ? ring : 0;
  shared.transposing_at = shared.slots_at + config.warps() * staging.slots * staging.slot_bytes;
  shared.vectors_at = shared.transposing_at + config.transposing_bytes;
  // The rows that wgmma reads past a short A must lie inside the block's memory.
  const int read_rows = analysis.main_loop->swaps() ? config.loaded_rows : config.rows();
  const int read_past_ring = std::max(0, read_rows * analysis.main_loop->step_bytes - config.stage_bytes);
  shared.ring_barriers_at =
      std::max(ring + read_past_ring, shared.vectors_at + config.warpgroups * staging.vector_bytes);
  shared.slot_barriers_at = shared.ring_barriers_at + 16 * config.stages;
  shared.verdicts_at = shared.slot_barriers_at + 8 * config.warps() * staging.slots;
  shared.bytes = shared.verdicts_at + 4 * config.warpgroups;
  return shared;
}

Address take_workspace(Plan& plan, std::int64_t bytes) {
  const Address address{{Buffer::Kind::Workspace}, plan.workspace_bytes};
  plan.workspace_bytes += round_up(bytes, kWorkspaceAlignment);
  return address;
}

/// Whether each thread of two consumer warpgroups can give the producer eight more registers.
bool can_spare_registers_for_producer(const Analysis& analysis, const Config& config) {
  constexpr int kFewestForAnEpilogue = 56;
  return config.warpgroups <= 2 && spare_registers(config) > kFewestForAnEpilogue &&
         !analysis.main_loop->has_fresh_sums;
}

GemmPlan plan_gemm(Plan& plan, const GemmLayout& layout) {
  const Analysis& analysis = *plan.analysis;
  const Config& config = plan.config;
  GemmPlan gemm{&layout, make_schedule(analysis, layout, config), plan_staging(analysis, layout, config)};
  const std::int64_t most_items =
      layout.rows.is_ragged ? gemm.schedule.most_row_tiles * gemm.schedule.column_tiles : gemm.schedule.items;
  if (most_items > std::numeric_limits<std::int32_t>::max()) {
    throw OperandError("the product has more than 2^31 tiles: split its batches over several calls");
  }
  const bool has_tma = analysis.skeleton().has_tma;
  gemm.a_boxes = cut_boxes(layout.a, layout.a.by_segment[0], config.loaded_rows, has_tma, config.cluster_columns > 1);
  // Boxes past a group's end are filled with zeros, which take less energy to multiply than the next group's rows.
  constexpr int kRaggedBoxRows = 32;
  if (has_tma && layout.rows.is_ragged && layout.a.is_k_major && !analysis.main_loop->swaps() &&
      gemm.a_boxes.mn % kRaggedBoxRows == 0) {
    gemm.a_boxes = {kRaggedBoxRows, config.loaded_rows / kRaggedBoxRows};
  }
  gemm.a_boxes.is_trimmed = analysis.trims_a(layout);
  for (std::size_t i = 0; i < gemm.staging.segments.size(); ++i) {
    gemm.b_boxes.push_back(cut_boxes(layout.b, layout.b.by_segment[i], gemm.staging.segments[i].tap_width, has_tma,
                                     config.cluster_rows > 1));
  }
  gemm.shared = lay_out_shared(analysis, config, gemm.staging);
  // Registers are handed over by whole warpgroups. A lone warpgroup needs no more, so its TMA producer is one warp.
  const int needed = analysis.main_loop->producer_registers;
  const int producer_threads = config.warpgroups > 1 || needed > 0 ? kWarpgroupThreads : 32;
  gemm.threads =
      config.warpgroups * kWarpgroupThreads + (analysis.skeleton().is_warp_specialised ? producer_threads : 0);
  const bool is_roomy = can_spare_registers_for_producer(analysis, config);
  gemm.producer_registers = is_roomy ? 40 : 24;
  gemm.consumer_registers = config.most_registers() - (is_roomy ? 8 : 0);
  if (needed > 0) {
    // The block starts with 504 registers for each thread of a warpgroup, or with four warpgroups 512.
    gemm.producer_registers = needed;
    gemm.consumer_registers = (config.warpgroups > 2 ? (512 - needed) / 3 : (504 - needed) / 2) / 8 * 8;
  }
  gemm.blocks = static_cast<int>(std::min(most_items, gemm.schedule.workers)) * config.cluster();
  const std::int64_t splits = (gemm.schedule.items - gemm.schedule.whole_items) * config.cluster();
  gemm.split_sums = take_workspace(plan, splits * config.rows() * config.columns * 4);
  gemm.split_counters = take_workspace(plan, splits / config.splits * config.warpgroups_in_tile() * 8);
  if (layout.rows.is_ragged) {
    gemm.item_count = take_workspace(plan, 4);
    gemm.bands = take_workspace(plan, 16 * gemm.schedule.most_row_tiles);
  }
  return gemm;
}

/// Gives each share of each reduction its range of slots.
void number_slots(Plan& plan, const GemmPlan& gemm, std::map<std::pair<int, int>, std::int64_t>& firsts) {
  const Gemm& lowered = *gemm.layout->lowered;
  for (std::size_t i = 0; i < lowered.segments.size(); ++i) {
    const Segment& segment = lowered.segments[i];
    for (const Partial& partial : segment.partials) {
      SlotNumbering numbering;
      std::int64_t count =
          partial.over_columns ? gemm.schedule.segment_starts[i + 1] - gemm.schedule.segment_starts[i] : 1;
      numbering.row_step = count;
      if (partial.over_rows) count *= gemm.schedule.most_row_tiles * plan.config.warpgroups_in_tile() * kWarpgroupWarps;
      for (const int digit : partial.reduced_digits) {
        const bool is_column = segment.digits[digit].axis == Axis::Column;
        if (is_column ? partial.over_columns : partial.over_rows && digit >= lowered.first_tiled) continue;
        numbering.digits = numbering.digits + Affine::of(digit, count);
        count *= segment.digits[digit].size;
      }
      std::int64_t& total = plan.slot_counts[partial.buffer.index];
      const auto [first, is_new] = firsts.try_emplace({partial.buffer.index, partial.share}, total);
      if (is_new) total += count;
      numbering.first = first->second;
      plan.numberings[&partial] = numbering;
    }
  }
}

}  // namespace

Address Plan::locate(Buffer buffer, DType dtype, std::int64_t offset) const {
  if (buffer.kind != Buffer::Kind::Workspace) return {buffer, offset * bytes_of(dtype)};
  return {{Buffer::Kind::Workspace}, workspace_offsets[buffer.index] + offset * bytes_of(dtype)};
}

Plan make_plan(const Analysis& analysis, const Config& config) {
  Plan plan{&analysis, config};
  plan.slot_counts.resize(analysis.temporaries.size());
  std::map<std::pair<int, int>, std::int64_t> firsts;
  for (const GemmLayout& layout : analysis.gemms) {
    plan.gemms.push_back(plan_gemm(plan, layout));
    number_slots(plan, plan.gemms.back(), firsts);
  }
  for (std::size_t i = 0; i < analysis.temporaries.size(); ++i) {
    const Temporary& temporary = analysis.temporaries[i];
    plan.slot_counts[i] = std::max<std::int64_t>(plan.slot_counts[i], 1);
    const std::int64_t bytes = plan.slot_counts[i] * temporary.elements * bytes_of(temporary.dtype);
    plan.workspace_offsets.push_back(take_workspace(plan, bytes).byte_offset);
  }
  return plan;
}

std::int64_t loop_count(const Plan& plan, const Cell& loop) {
  return loop.buffer.kind == Buffer::Kind::Workspace ? plan.slot_counts[loop.buffer.index] : loop.size;
}

int sweep_helpers(const Plan& plan, const Sweep& sweep) {
  constexpr std::int64_t kAddendsForAThread = 8;
  std::int64_t longest = 1;
  for (const Cell& cell : sweep.body.cells) {
    if (cell.kind == CellKind::Loop) longest = std::max(longest, loop_count(plan, cell));
  }
  // A block's elements should fill a 32-byte sector, unless they are so few that each can have an SM. More threads than
  // the GPU holds gain nothing.
  const std::int64_t fewest_in_a_block = sweep.elements <= plan.analysis->gpu.sms ? 1 : 8;
  const std::int64_t resident_threads = std::int64_t{2048} * plan.analysis->gpu.sms;
  const std::int64_t wanted =
      std::min({longest / kAddendsForAThread, 256 / fewest_in_a_block, resident_threads / sweep.elements});
  return static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(std::max<std::int64_t>(wanted, 1))));
}

}  // namespace epifuse
