#include "plan/groups.h"

#include <fmt/format.h>

#include <algorithm>

#include "epifuse/error.h"
#include "ir/types.h"
#include "plan/operands.h"

namespace epifuse {
namespace {

/// A supertile of A stays in L2 up to this fraction of its size.
constexpr std::int64_t kL2PerSupertile = 6;
/// If fewer rows stay, the tiles that run together share their reads best as a square with about this side.
constexpr std::int64_t kFewestSupertileRows = 2048;

/// The pieces of `side` that cover `size` in `groups` groups. A group's last piece is half empty on average.
std::int64_t expected_pieces(std::int64_t size, std::int64_t groups, std::int64_t side) {
  return std::max(groups, ceil_div(size + (groups - 1) * side / 2, side));
}

}  // namespace

std::int64_t used_groups(const Product& product) { return std::min(product.groups(), product.m()); }

void count_ragged_tiles(const Product& product, const Config& config, Schedule& schedule) {
  const std::int64_t m = product.m();
  const std::int64_t height = config.loaded_rows;
  schedule.cluster_rows = schedule.row_tiles = expected_pieces(m, used_groups(product), height);
  schedule.most_row_tiles = std::min(m, (m + (product.groups() + 1) * (height - 1)) / height);
}

void order_ragged_tiles(const Analysis& analysis, const GemmLayout& layout, const Config& config, Schedule& schedule) {
  const Product& product = analysis.problem->product;
  const std::int64_t row_bytes = analysis.steps * analysis.step_bytes(layout.a);
  const std::int64_t rows = std::max(kFewestSupertileRows, analysis.gpu.l2_bytes / kL2PerSupertile / row_bytes);
  schedule.supertile_width = rows / config.loaded_rows;

  const std::int64_t b_bytes = schedule.column_tiles * config.columns * analysis.steps * analysis.step_bytes(layout.b);
  const auto a = static_cast<double>(product.m()) * static_cast<double>(row_bytes);
  const auto b =
      static_cast<double>(expected_pieces(product.m(), used_groups(product), rows)) * static_cast<double>(b_bytes);
  schedule.operand_bytes = a + b;
  schedule.share_of_a = a / (a + b);
  schedule.neighbours_share_a = false;
  schedule.neighbours = std::min(schedule.supertile_width, schedule.row_tiles / used_groups(product));
}

bool runs_empty_tiles(const GemmLayout& layout) {
  return std::ranges::any_of(layout.lowered->segments, [](const Segment& segment) {
    return std::ranges::any_of(segment.partials, &Partial::over_rows);
  });
}

bool gathers_a(const Analysis& analysis) { return analysis.main_loop->gathers_rows && !gathers_b(analysis); }

bool gathers_b(const Analysis& analysis) {
  const std::optional<GatheredRows>& gathered = analysis.problem->product.gathered;
  return analysis.main_loop->gathers_rows && gathered && gathered->is_b;
}

Cells without_gathering_sweep(const Product& product, Cells cells) {
  const Stretch& stretch = product.stretches[0];
  drop_sweeps_into((product.gathered && product.gathered->is_b ? stretch.any_b() : stretch.a).buffer, cells);
  return cells;
}

std::int64_t mean_steps_of_a_group(const Product& product, int step_k) {
  if (product.stretches.size() > 1) {
    throw OperandError(fmt::format(
        "on a GPU, products with groups of K must share their left operand, but this is {}: make a call for each",
        describe(product)));
  }
  return ceil_div(expected_pieces(product.k(), product.groups(), step_k), product.groups());
}

}  // namespace epifuse
