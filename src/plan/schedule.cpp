#include "plan/schedule.h"

#include <algorithm>
#include <cmath>

#include "ir/types.h"

namespace epifuse {
namespace {

/// Each half of a Hopper's L2 keeps its own copy of what all multiprocessors read, and the other operand streams
/// through too. An epilogue's tensors take up to half of what is left.
constexpr double kBandShareOfL2 = 0.34;
/// About the clusters that sit close enough for L2 to serve their reads of the same lines as one.
constexpr std::int64_t kNeighbours = 8;
constexpr std::int64_t kLongestRun = 32;
/// Bands of columns have to move less than this share of what bands of rows do.
constexpr double kWorthwhileColumns = 0.98;

/// One direction of the grid of clusters, and the bytes of its operand that each reads.
struct Side {
  std::int64_t extent;
  double bytes;

  [[nodiscard]] double all_bytes() const { return static_cast<double>(extent) * bytes; }
};

struct Banding {
  std::int64_t width;
  double bytes;
};

Banding make_bands(double room, std::int64_t workers, Side held, Side streamed) {
  const double resident = room / held.bytes;
  // If too few fit, only the clusters that run together share their reads, and do so best as a square.
  const double square = std::sqrt(static_cast<double>(workers) * streamed.bytes / held.bytes);
  const std::int64_t bands = ceil_div(held.extent, static_cast<std::int64_t>(std::max({resident, square, 1.0})));
  const std::int64_t width = ceil_div(held.extent, bands);
  const std::int64_t held_reads =
      resident >= static_cast<double>(width) ? 1 : ceil_div(streamed.extent * width, workers);
  return {width, held.bytes * static_cast<double>(held.extent * held_reads) +
                     streamed.bytes * static_cast<double>(streamed.extent * bands)};
}

bool reads_along_rows(const PassSurvey& pass) {
  return std::ranges::any_of(pass.traffic, [](const Traffic& traffic) {
    return std::ranges::any_of(traffic.transfers,
                               [](const Transfer& transfer) { return !transfer.is_store && !transfer.is_transposed; });
  });
}

/// Orders `rows` by `columns` clusters for L2.
void choose_order(const Survey& survey, const PassSurvey& pass, const Config& config, std::int64_t rows,
                  std::int64_t columns, Schedule& schedule) {
  const auto line_bytes = static_cast<double>(survey.steps * kStepBytes);
  const std::int64_t a_lines = std::min(std::int64_t{config.cluster_rows} * config.rows(), pass.rows.inner_count);
  const std::int64_t b_lines = std::int64_t{config.cluster_columns} * config.columns;
  // With a B for each batch, no band has anything to gain from the next batch.
  const std::int64_t batches = pass.pass->b_address.terms.empty() ? 1 : pass.rows.outer_count;
  const Side a{rows / batches, line_bytes * static_cast<double>(a_lines)};
  const Side b{columns, line_bytes * static_cast<double>(b_lines)};
  const auto l2_bytes = static_cast<double>(survey.gpu.l2_bytes);
  const double room =
      kBandShareOfL2 * l2_bytes / (1 + std::min(1.0, pass.epilogue_bytes / (kBandShareOfL2 * l2_bytes)));
  const Banding by_rows = make_bands(room, schedule.workers, a, b);
  const Banding by_columns = make_bands(room, schedule.workers, b, a);
  schedule.bands_of_rows = kWorthwhileColumns * by_rows.bytes <= by_columns.bytes;
  schedule.banded_extent = schedule.bands_of_rows ? rows : columns;
  schedule.band_length = schedule.bands_of_rows ? columns : rows;
  schedule.band_width = schedule.bands_of_rows ? by_rows.width : by_columns.width;
  schedule.operand_bytes = std::min(by_rows.bytes, by_columns.bytes) * static_cast<double>(batches);
  schedule.share_of_a = a.all_bytes() / (a.all_bytes() + b.all_bytes());
  schedule.epilogue_streams = pass.epilogue_bytes > std::max(l2_bytes, schedule.operand_bytes);

  // Neighbours should have in common the operand of which a cluster reads more. Across a band, that is the streamed
  // one.
  const std::int64_t a_gain = a_lines * (std::min(b.extent, kNeighbours) - 1);
  const std::int64_t b_gain = b_lines * (std::min(a.extent, kNeighbours) - 1);
  schedule.neighbours_share_a = a_gain == b_gain ? !schedule.bands_of_rows : a_gain > b_gain;
  const bool runs_along = schedule.neighbours_share_a == schedule.bands_of_rows;
  schedule.run_length = runs_along ? std::min(kNeighbours, schedule.band_length) : 1;
  schedule.neighbours = runs_along ? schedule.run_length : schedule.band_width;

  // Full-size inputs come faster in long stretches of a row. A run's part of B has to last until the band's last row.
  if (runs_along && schedule.bands_of_rows && reads_along_rows(pass)) {
    const std::int64_t fitting = static_cast<std::int64_t>(room / b.bytes) / kNeighbours * kNeighbours;
    schedule.run_length = std::min(std::clamp(fitting, kNeighbours, kLongestRun), schedule.band_length);
  }
}

}  // namespace

Schedule make_schedule(const Survey& survey, const PassSurvey& pass, const Config& config) {
  Schedule schedule;
  schedule.row_tiles = ceil_div(pass.rows.inner_count, config.rows());
  schedule.segment_starts = {0};
  for (std::size_t segment = 0; segment < pass.columns.size(); ++segment) {
    schedule.column_tiles += ceil_div(pass.columns[segment].length(), tap_width(pass, segment, config.columns));
    schedule.segment_starts.push_back(schedule.column_tiles);
  }
  schedule.cluster_rows = ceil_div(schedule.row_tiles, config.cluster_rows);
  const std::int64_t rows = pass.rows.outer_count * schedule.cluster_rows;
  const std::int64_t columns = ceil_div(schedule.column_tiles, config.cluster_columns);
  schedule.workers = survey.multiprocessors * config.blocks_per_sm / config.cluster();
  choose_order(survey, pass, config, rows, columns, schedule);

  const std::int64_t split = config.parts > 1 ? rows * columns % schedule.workers : 0;
  schedule.whole_items = rows * columns - split;
  schedule.items = schedule.whole_items + split * config.parts;
  return schedule;
}

}  // namespace epifuse
