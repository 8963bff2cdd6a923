#include "plan/configs.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "ir/types.h"
#include "plan/block_scales.h"
#include "plan/groups.h"
#include "plan/schedule.h"
#include "plan/staging.h"

namespace epifuse {
namespace {

/// The ring is offered as deep as leaves the epilogue each of these, for each warp.
constexpr std::array<int, 4> kStagingForAWarp = {2304, 4352, 8192, 12288};
constexpr int kMostStages = 24;
constexpr int kMostPortableStages = 4;
/// Clusters of four fit on only about 120 of an H100's 132 SMs, and were slower on every aligned shape
/// tried.
constexpr int kLargestCluster = 2;
constexpr int kMostSplits = 32;
constexpr std::int64_t kMostWavesWorthSplitting = 24;
constexpr std::int64_t kFewestStepsInASplit = 4;

/// The driver keeps 1 KiB for each block, and its figure allows for only one.
int block_bytes(const Analysis& analysis, const Config& config) {
  return (analysis.gpu.shared_bytes + 1024) / config.blocks_per_sm - 1024 - kBarrierBytes - config.transposing_bytes;
}

bool fits(const Analysis& analysis, const TileShape& tile) {
  // Blocks that could share an SM would spread over more of them than the caller allows.
  if (tile.blocks_per_sm > 1 && analysis.leaves_sms_free()) return false;
  return std::ranges::all_of(analysis.gemms, [&](const GemmLayout& layout) {
    for (std::size_t segment = 0; segment < layout.columns.size(); ++segment) {
      if (tap_width(layout, segment, tile.columns) == 0) return false;
    }
    return layout.b.is_k_major || tile.columns % kMnMajorBoxSide == 0;
  });
}

/// Several scaled subtotals are added up in a second set of sums. If those spill, ptxas serialises every wgmma.
bool has_room_for_subtotals(const Analysis& analysis, const TileShape& tile) {
  if (std::ranges::count_if(analysis.problem->product.subtotals, &Subtotal::is_scaled) < 2) return true;
  const int sets = analysis.main_loop->has_fresh_sums ? 2 : 1;
  constexpr int kForScales = 24;
  return spare_registers(Config{tile}) >= sets * tile.atoms * tile.columns / 2 + kForScales;
}

std::vector<TileShape> offered_tiles(const Analysis& analysis) {
  std::vector<TileShape> tiles;
  for (const TileShape& tile : analysis.main_loop->tiles) {
    if (fits(analysis, tile)) tiles.push_back(tile);
  }
  const auto is_cramped = [&](const TileShape& tile) { return !has_room_for_subtotals(analysis, tile); };
  if (!std::ranges::all_of(tiles, is_cramped)) std::erase_if(tiles, is_cramped);
  return tiles;
}

/// wgmma always takes 64 rows, but those past A's own may hold anything: a stage's B serves for them.
int rows_to_load(const Analysis& analysis, const TileShape& tile) {
  std::int64_t rows = kFragmentSide / 2;
  for (const GemmLayout& layout : analysis.gemms)
    rows = std::max<std::int64_t>({rows, layout.rows.inner_count, layout.a.is_k_major ? 0 : kAtomRows});
  if (analysis.decodes()) rows = std::max<std::int64_t>(analysis.decoded_rows(), kFragmentSide / 2);
  if (analysis.main_loop->swaps()) {
    // The rows are then wgmma's N, which may be short. Powers of two keep the kernels few.
    const bool is_short = rows <= kAtomRows && tile.team_rows() == tile.rows();
    return is_short ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))) : tile.rows();
  }
  const bool is_short = analysis.main_loop->widest_wgmma > 0 && tile.rows() == kAtomRows && rows <= kAtomRows / 2;
  return is_short ? static_cast<int>(round_up(rows, kFragmentSide)) : tile.rows();
}

/// Swapped sums are transposed in layers, of an 8 x 8 block from each of a team's warps to each that has rows. One
/// layer must fit, and more save barriers.
int transposing_bytes(const Config& config) {
  constexpr int kBlockBytes = 8 * 8 * 4;
  constexpr int kWorthwhileForAWarpgroup = 8192;
  const int rows = std::min(config.loaded_rows, config.team_rows());
  const int warps = config.team_warpgroups() * kWarpgroupWarps;
  const int layer = warps * std::min(warps, std::max(rows / kFragmentSide, 1)) * kBlockBytes;
  const int worthwhile = std::min(rows * config.columns * 4, config.team_warpgroups() * kWorthwhileForAWarpgroup);
  return config.warpgroups / config.team_warpgroups() * std::max(layer, worthwhile);
}

Config with_stage_size(const Analysis& analysis, const TileShape& tile) {
  Config config{tile, rows_to_load(analysis, tile)};
  const int b_step_bytes =
      analysis.gemms.empty() ? analysis.main_loop->step_bytes : analysis.step_bytes(analysis.gemms[0].b);
  if (analysis.main_loop->swaps()) config.transposing_bytes = transposing_bytes(config);
  config.a_bytes = config.loaded_rows *
                   (analysis.decodes() ? analysis.step_bytes(analysis.gemms[0].a) : analysis.main_loop->step_bytes);
  config.stage_bytes = config.a_bytes + config.columns * b_step_bytes + stage_scale_bytes(analysis, tile);
  return config;
}

/// The deepest ring, and each shallower one that gives the epilogue wider chunks or more of the slots that it can use.
std::vector<int> stage_counts(const Analysis& analysis, Config config) {
  const int room = block_bytes(analysis, config);
  if (!analysis.skeleton().is_warp_specialised) {
    const int count = std::min(room / config.stage_bytes, kMostPortableStages);
    return count >= 2 ? std::vector{count} : std::vector<int>{};
  }
  std::vector<int> counts;
  int best_ease = -1;
  for (const int staging : kStagingForAWarp) {
    config.stages = std::min((room - staging * config.warps()) / config.stage_bytes, kMostStages);
    if (config.stages < (analysis.decodes() && counts.empty() ? 2 : 3)) break;
    int ease = 0;
    for (const GemmLayout& layout : analysis.gemms) {
      const StagingPlan plan = plan_staging(analysis, layout, config);
      for (const Staging& segment : plan.segments) {
        ease += segment.chunk_columns + std::min(plan.slots, segment.fetched_bytes > 0 ? 3 : 2) +
                static_cast<int>(segment.boxes.size() + segment.vectors.size());
      }
    }
    if (ease > best_ease) counts.push_back(config.stages);
    best_ease = std::max(best_ease, ease);
  }
  return counts;
}

/// 1, and the most splits that the last wave has room for, and half of that.
std::set<int> split_counts(const Analysis& analysis, const Config& config) {
  if (analysis.gemms.size() != 1 || analysis.ragged() != Ragged::None) return {1};
  const Schedule schedule = make_schedule(analysis, analysis.gemms[0], config);
  const std::int64_t left_over = schedule.items % schedule.workers;
  if (left_over == 0 || schedule.items > kMostWavesWorthSplitting * schedule.workers) return {1};
  // Blocks that share an SM speed up as others finish, so a last wave of splits only adds a second start.
  if (analysis.decodes() && config.blocks_per_sm > 1 && schedule.items > schedule.workers) return {1};
  const std::int64_t fewest_steps = analysis.decodes() ? kFewestStepsInASplit / 2 : kFewestStepsInASplit;
  const int most = static_cast<int>(
      std::min({schedule.workers / left_over, analysis.steps / fewest_steps, std::int64_t{kMostSplits}}));
  return {1, std::max(most / 2, 1), std::max(most, 1)};
}

std::vector<Config> with_clusters(const Analysis& analysis, Config config) {
  if (!analysis.skeleton().has_tma || config.blocks_per_sm > 1 || analysis.gemms.empty()) return {config};
  // With ragged rows a cluster pads each group to its own height, and was up to an eighth slower even without that.
  if (analysis.ragged() == Ragged::Rows) return {config};
  const Schedule alone = make_schedule(analysis, analysis.gemms[0], config);
  const int most_rows = alone.row_tiles > 1 && !gathers_b(analysis) ? 2 : 1;
  // Gathered rows cannot be shared.
  const bool can_share_a = config.loaded_rows == config.rows() && !gathers_a(analysis);
  const int most_columns = alone.column_tiles > 1 && can_share_a ? 2 : 1;
  std::vector<Config> configs;
  for (config.cluster_columns = 1; config.cluster_columns <= most_columns; ++config.cluster_columns) {
    for (config.cluster_rows = 1; config.cluster_rows <= most_rows; ++config.cluster_rows) {
      if (config.cluster() <= std::min(analysis.sms, kLargestCluster)) configs.push_back(config);
    }
  }
  return configs;
}

/// Halving changes a kernel only if its tiles need more than half of the room.
bool is_worth_halving(const Analysis& analysis, const Config& config) {
  if (!can_spare_half(analysis) || config.blocks_per_sm < 4 || config.splits > 1) return false;
  const Schedule whole = make_schedule(analysis, analysis.gemms[0], config);
  return 2 * whole.items > whole.workers;
}

}  // namespace

bool can_spare_half(const Analysis& analysis) {
  return analysis.decodes() && analysis.decodings[0].bits_per_weight() > 4 && analysis.ragged() == Ragged::None;
}

std::string label_of(const Analysis& analysis, const Config& config) {
  const char* schedule = config.is_ping_pong ? "pingpong" : "coop";
  std::string label = fmt::format("{}x{}-{}", config.rows(), config.columns,
                                  analysis.skeleton().is_warp_specialised ? schedule : analysis.skeleton().name);
  if (config.team_warpgroups() > 1) label += "-parts";
  if (config.blocks_per_sm > 1) label += fmt::format("-b{}", config.blocks_per_sm);
  if (config.is_halved) label += "-half";
  label += fmt::format("-s{}", config.stages);
  if (config.cluster() > 1)
    label += fmt::format("-share{}{}", config.cluster_columns > 1 ? "A" : "", config.cluster_rows > 1 ? "B" : "");
  if (config.splits > 1) label += fmt::format("-k{}", config.splits);
  return label;
}

int staging_bytes(const Analysis& analysis, const Config& config) {
  const int ring = config.stages * config.stage_bytes;
  return analysis.skeleton().is_warp_specialised ? block_bytes(analysis, config) - ring : ring;
}

int tap_width(const GemmLayout& layout, std::size_t segment, int tile_columns) {
  const Segment& own = layout.lowered->segments[segment];
  const int unit = tap_width_unit(own, layout.b, layout.b.by_segment[segment]);
  return tile_columns / static_cast<int>(own.taps.size()) / unit * unit;
}

std::vector<Config> offered_configs(const Analysis& analysis) {
  std::vector<Config> configs;
  for (const TileShape& shape : offered_tiles(analysis)) {
    const Config tile = with_stage_size(analysis, shape);
    const std::vector<int> stages = stage_counts(analysis, tile);
    for (Config config : with_clusters(analysis, tile)) {
      for (const int splits : split_counts(analysis, config)) {
        config.splits = splits;
        for (const int count : stages) {
          config.stages = count;
          configs.push_back(config);
          if (is_worth_halving(analysis, config)) configs.emplace_back(config).is_halved = true;
        }
      }
    }
  }
  return configs;
}

}  // namespace epifuse
