#include "plan/schedule.h"

#include <algorithm>
#include <cmath>

#include "ir/types.h"
#include "plan/groups.h"

namespace epifuse {
namespace {

/// Each half of a Hopper's L2 keeps its own copy of what all SMs read, and the other operand streams
/// through too. An epilogue's tensors take up to half of what is left.
constexpr double kSupertileShareOfL2 = 0.34;
/// Tensors this many times the operands' size flood L2, and leave a supertile less still. Reading the streamed operand
/// more often costs little beside them.
constexpr double kFlood = 12;
constexpr double kLeftByAFlood = 0.6;
/// About the clusters that sit close enough for L2 to serve their reads of the same cache lines as one.
constexpr std::int64_t kNeighbours = 8;
constexpr std::int64_t kLongestStripe = 32;
/// Supertiles of columns have to move less than this share of what supertiles of rows do.
constexpr double kWorthwhileColumns = 0.98;

/// One direction of the grid of clusters, and the bytes of its operand that each reads.
struct Side {
  std::int64_t extent;
  double bytes;

  [[nodiscard]] double all_bytes() const { return static_cast<double>(extent) * bytes; }
};

struct Supertiling {
  std::int64_t width;
  double bytes;
};

Supertiling make_supertiles(double room, std::int64_t workers, Side held, Side streamed) {
  const double resident = room / held.bytes;
  // If too few fit, only the clusters that run together share their reads, and do so best as a square.
  const double square = std::sqrt(static_cast<double>(workers) * streamed.bytes / held.bytes);
  const std::int64_t supertiles = ceil_div(held.extent, static_cast<std::int64_t>(std::max({resident, square, 1.0})));
  const std::int64_t width = ceil_div(held.extent, supertiles);
  const std::int64_t held_reads =
      resident >= static_cast<double>(width) ? 1 : ceil_div(streamed.extent * width, workers);
  return {width, held.bytes * static_cast<double>(held.extent * held_reads) +
                     streamed.bytes * static_cast<double>(streamed.extent * supertiles)};
}

bool reads_along_rows(const GemmLayout& layout) {
  return std::ranges::any_of(layout.traffic, [](const Traffic& traffic) {
    return std::ranges::any_of(traffic.transfers,
                               [](const Transfer& transfer) { return !transfer.is_store && !transfer.is_transposed; });
  });
}

/// Orders `rows` by `columns` clusters for L2.
void choose_order(const Analysis& analysis, const GemmLayout& layout, const Config& config, std::int64_t rows,
                  std::int64_t columns, Schedule& schedule) {
  const std::int64_t a_rows = std::min(std::int64_t{config.cluster_rows} * config.rows(), layout.rows.inner_count);
  const std::int64_t b_columns = std::int64_t{config.cluster_columns} * config.columns;
  // With a B for each batch, no supertile has anything to gain from the next batch.
  const std::int64_t batches = layout.rows.is_ragged                  ? used_groups(analysis.problem->product)
                               : layout.lowered->has_b_for_each_batch ? layout.rows.outer_count
                                                                      : 1;
  const Side a{rows / batches, static_cast<double>(a_rows * analysis.steps * analysis.step_bytes(layout.a))};
  const Side b{columns, static_cast<double>(b_columns * analysis.steps * analysis.step_bytes(layout.b))};
  const auto l2_bytes = static_cast<double>(analysis.gpu.l2_bytes);
  double room = kSupertileShareOfL2 * l2_bytes;
  room /= 1 + std::min(1.0, layout.epilogue_bytes / room);
  if (layout.epilogue_bytes > kFlood * (a.all_bytes() + b.all_bytes()) * static_cast<double>(batches))
    room *= kLeftByAFlood;
  const Supertiling by_rows = make_supertiles(room, schedule.workers, a, b);
  const Supertiling by_columns = make_supertiles(room, schedule.workers, b, a);
  schedule.supertiles_of_rows = kWorthwhileColumns * by_rows.bytes <= by_columns.bytes;
  schedule.raster_extent = schedule.supertiles_of_rows ? rows : columns;
  schedule.supertile_length = schedule.supertiles_of_rows ? columns : rows;
  schedule.supertile_width = schedule.supertiles_of_rows ? by_rows.width : by_columns.width;
  schedule.operand_bytes = std::min(by_rows.bytes, by_columns.bytes) * static_cast<double>(batches);
  schedule.share_of_a = a.all_bytes() / (a.all_bytes() + b.all_bytes());
  schedule.b_streams = b.all_bytes() > l2_bytes / 2;
  schedule.epilogue_streams = layout.epilogue_bytes > std::max(l2_bytes, schedule.operand_bytes);

  // Neighbours should have in common the operand of which a cluster reads more. Across a supertile, that is the
  // streamed one.
  const std::int64_t a_gain = a_rows * (std::min(b.extent, kNeighbours) - 1);
  const std::int64_t b_gain = b_columns * (std::min(a.extent, kNeighbours) - 1);
  schedule.neighbours_share_a = a_gain == b_gain ? !schedule.supertiles_of_rows : a_gain > b_gain;
  const bool has_stripes = schedule.neighbours_share_a == schedule.supertiles_of_rows;
  schedule.stripe_length = has_stripes ? std::min(kNeighbours, schedule.supertile_length) : 1;
  schedule.neighbours = has_stripes ? schedule.stripe_length : schedule.supertile_width;

  // Full-size inputs come faster in long stretches of a row. A stripe's share of B has to last until the supertile's
  // last row.
  if (has_stripes && schedule.supertiles_of_rows && reads_along_rows(layout)) {
    const std::int64_t fitting = static_cast<std::int64_t>(room / b.bytes) / kNeighbours * kNeighbours;
    schedule.stripe_length = std::min(std::clamp(fitting, kNeighbours, kLongestStripe), schedule.supertile_length);
  }
}

}  // namespace

bool has_policy_for_b(const Analysis& analysis, const GemmLayout& layout, const Config& config) {
  const bool has_few_rows = config.loaded_rows < kAtomRows && analysis.ragged() == Ragged::None;
  return has_few_rows && layout.rows.outer.empty() && layout.b.packing == 1 && !analysis.is_sparse();
}

Schedule make_schedule(const Analysis& analysis, const GemmLayout& layout, const Config& config) {
  Schedule schedule;
  schedule.row_tiles = ceil_div(layout.rows.inner_count, config.rows());
  schedule.segment_starts = {0};
  for (std::size_t segment = 0; segment < layout.columns.size(); ++segment) {
    schedule.column_tiles += ceil_div(layout.columns[segment].length(), tap_width(layout, segment, config.columns));
    schedule.segment_starts.push_back(schedule.column_tiles);
  }
  schedule.cluster_rows = ceil_div(schedule.row_tiles, config.cluster_rows);
  schedule.most_row_tiles = schedule.row_tiles;
  if (layout.rows.is_ragged) count_ragged_tiles(analysis.problem->product, config, schedule);
  const std::int64_t rows = layout.rows.outer_count * schedule.cluster_rows;
  const std::int64_t columns = ceil_div(schedule.column_tiles, config.cluster_columns);
  schedule.workers = analysis.sms * config.own_blocks_per_sm() / config.cluster();
  choose_order(analysis, layout, config, rows, columns, schedule);
  if (layout.rows.is_ragged) order_ragged_tiles(analysis, layout, config, schedule);

  const std::int64_t split = config.splits > 1 ? rows * columns % schedule.workers : 0;
  schedule.whole_items = rows * columns - split;
  schedule.items = schedule.whole_items + split * config.splits;
  return schedule;
}

}  // namespace epifuse
