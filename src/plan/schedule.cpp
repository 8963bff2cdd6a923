#include "plan/schedule.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "ir/types.h"

namespace epifuse {
namespace {

/// Each half of a Hopper's L2 keeps its own copy of what all multiprocessors read, and the other operand and the
/// outputs stream through too.
constexpr double kBandShareOfL2 = 0.3;

struct Banding {
  std::int64_t width;
  double bytes;
};

/// Bands across `extent` clusters that read `held` bytes each, along `length` that read `streamed` bytes each.
Banding make_bands(const Survey& survey, std::int64_t workers, std::int64_t extent, double held, std::int64_t length,
                   double streamed) {
  const char* experiment = std::getenv("EPIFUSE_X_BAND");
  const double share = experiment != nullptr ? std::atof(experiment) : kBandShareOfL2;
  const double resident = share * static_cast<double>(survey.gpu.l2_bytes) / held;
  // If too few fit, only the clusters that run together share their reads, and do so best as a square.
  const double square = std::sqrt(static_cast<double>(workers) * streamed / held);
  const auto widest = static_cast<std::int64_t>(std::max({resident, square, 1.0}));
  const std::int64_t bands = ceil_div(extent, widest);
  const std::int64_t width = ceil_div(extent, bands);
  const double held_reads =
      resident >= square ? 1 : std::max(1.0, static_cast<double>(length * width) / static_cast<double>(workers));
  return {width, held * static_cast<double>(extent) * held_reads + streamed * static_cast<double>(length * bands)};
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
  const int down = config.sharing == Sharing::B ? 2 : 1;
  const int across = config.sharing == Sharing::A ? 2 : 1;
  schedule.cluster_rows = ceil_div(schedule.row_tiles, down);
  const std::int64_t rows = pass.rows.outer_count * schedule.cluster_rows;
  const std::int64_t columns = ceil_div(schedule.column_tiles, across);
  schedule.workers = survey.multiprocessors * config.blocks_per_sm / config.cluster();

  const auto line_bytes = static_cast<double>(survey.steps * kStepBytes);
  const double a_bytes =
      line_bytes * static_cast<double>(std::min<std::int64_t>(down * config.rows(), pass.rows.inner_count));
  const double b_bytes = line_bytes * across * config.columns;
  // With a B for each batch, no band has anything to gain from the next batch.
  const std::int64_t batches = pass.pass->b_address.terms.empty() ? 1 : pass.rows.outer_count;
  const Banding by_rows = make_bands(survey, schedule.workers, rows / batches, a_bytes, columns, b_bytes);
  const Banding by_columns = make_bands(survey, schedule.workers, columns, b_bytes, rows / batches, a_bytes);
  schedule.bands_of_rows = by_rows.bytes <= by_columns.bytes;
  schedule.banded_extent = schedule.bands_of_rows ? rows : columns;
  schedule.band_length = schedule.bands_of_rows ? columns : rows;
  schedule.band_width = schedule.bands_of_rows ? by_rows.width : by_columns.width;
  schedule.operand_bytes = std::min(by_rows.bytes, by_columns.bytes) * static_cast<double>(batches);

  const std::int64_t split = config.parts > 1 ? rows * columns % schedule.workers : 0;
  schedule.whole_items = rows * columns - split;
  schedule.items = schedule.whole_items + split * config.parts;
  return schedule;
}

}  // namespace epifuse
