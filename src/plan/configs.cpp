#include "plan/configs.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>

#include "ir/types.h"
#include "plan/schedule.h"

namespace epifuse {
namespace {

// clang-format off
// Teams, slabs, columns, ping-pong, blocks on one multiprocessor.
constexpr auto kWgmmaTiles = std::to_array<Config>({
    {2, 2, 192, true}, {2, 2, 160, true}, {2, 2, 128, true}, {2, 2, 64, true}, {2, 1, 256, true}, {2, 1, 128, true},
    {2, 2, 192}, {2, 2, 160}, {2, 2, 128},
    {2, 1, 256}, {2, 1, 224}, {2, 1, 192}, {2, 1, 160}, {2, 1, 128}, {2, 1, 96}, {2, 1, 64}, {2, 1, 32},
    {1, 1, 256}, {1, 1, 224}, {1, 1, 128}, {1, 1, 64}, {1, 1, 32},
    {1, 1, 128, false, 2}, {1, 1, 64, false, 2}, {1, 1, 32, false, 2},
});
// Promotion needs a second set of accumulators, and a second team in the main loop to hide it.
constexpr auto kPromotedTiles = std::to_array<Config>({
    {2, 2, 128}, {2, 1, 256}, {2, 1, 192}, {2, 1, 160}, {2, 1, 128}, {2, 1, 64},
    {1, 1, 256}, {1, 1, 128}, {1, 1, 64}, {1, 1, 32},
});
constexpr auto kPortableTiles = std::to_array<Config>({
    {2, 2, 128}, {1, 2, 128, false, 2}, {2, 1, 128}, {1, 2, 64, false, 2}, {1, 1, 64, false, 2},
    {1, 1, 32, false, 2}, {2, 1, 256}, {1, 1, 256},
});
// clang-format on

/// The ring is offered as deep as leaves the epilogue each of these, for each warp.
constexpr std::array<int, 3> kStagingForAWarp = {2304, 4352, 8192};
constexpr int kMostStages = 24;
constexpr int kMostPortableStages = 4;
constexpr int kMostParts = 32;
constexpr std::int64_t kFewestStepsInAPart = 4;

std::span<const Config> tiles_for(MainLoop main_loop) {
  if (main_loop == MainLoop::Wgmma) return kWgmmaTiles;
  if (main_loop == MainLoop::PromotedWgmma) return kPromotedTiles;
  return kPortableTiles;
}

/// The driver keeps 1 KiB for each block, and its figure allows for only one.
int block_bytes(const Survey& survey, const Config& config) {
  return (survey.gpu.shared_bytes + 1024) / config.blocks_per_sm - 1024 - kBarrierBytes;
}

bool fits(const Survey& survey, const Config& tile) {
  return std::ranges::all_of(survey.passes, [&](const PassSurvey& pass) {
    for (std::size_t segment = 0; segment < pass.columns.size(); ++segment) {
      if (tap_width(pass, segment, tile.columns) == 0) return false;
    }
    return pass.b.is_k_major || tile.columns % kMajorBoxLines == 0;
  });
}

/// wgmma always takes 64 rows, but those past A's own may hold anything: a stage's B serves for them.
int rows_to_load(const Survey& survey, const Config& tile) {
  constexpr int kFewRows = 16;
  const bool has_few = std::ranges::all_of(
      survey.passes, [](const PassSurvey& pass) { return pass.a.is_k_major && pass.rows.inner_count <= kFewRows; });
  return survey.is_hopper() && has_few && tile.rows() == kSlabRows ? kFewRows : tile.rows();
}

std::set<int> stage_counts(const Survey& survey, const Config& config) {
  const int room = block_bytes(survey, config);
  if (!survey.is_hopper()) return {std::min(room / config.stage_bytes(), kMostPortableStages)};
  std::set<int> counts;
  for (const int staging : kStagingForAWarp) {
    counts.insert(std::min((room - staging * config.warps()) / config.stage_bytes(), kMostStages));
  }
  return counts;
}

/// 1, and the most parts that the last wave has room for, and half of that.
std::set<int> part_counts(const Survey& survey, const Config& config) {
  if (survey.passes.size() != 1) return {1};
  const Schedule schedule = make_schedule(survey, survey.passes[0], config);
  const std::int64_t left_over = schedule.items % schedule.workers;
  if (left_over == 0) return {1};
  const int most = static_cast<int>(
      std::min({schedule.workers / left_over, survey.steps / kFewestStepsInAPart, std::int64_t{kMostParts}}));
  return {1, std::max(most / 2, 1), std::max(most, 1)};
}

std::vector<Sharing> sharings(const Survey& survey, const Config& config) {
  std::vector<Sharing> result = {Sharing::None};
  if (!survey.is_hopper() || survey.multiprocessors < 2 || config.blocks_per_sm > 1 || survey.passes.empty())
    return result;
  const Schedule schedule = make_schedule(survey, survey.passes[0], config);
  if (schedule.row_tiles > 1) result.push_back(Sharing::B);
  if (schedule.column_tiles > 1 && config.loaded_rows == config.rows()) result.push_back(Sharing::A);
  return result;
}

}  // namespace

std::string label_of(const Survey& survey, const Config& config) {
  constexpr std::array<std::string_view, 3> kSharings = {"", "-shareA", "-shareB"};
  const char* hopper_schedule = config.is_ping_pong ? "pingpong" : "coop";
  return fmt::format("{}x{}-{}{}-s{}{}{}", config.rows(), config.columns,
                     survey.is_hopper() ? hopper_schedule : "portable",
                     config.blocks_per_sm > 1 ? fmt::format("-b{}", config.blocks_per_sm) : "", config.stages,
                     kSharings.at(static_cast<std::size_t>(config.sharing)),
                     config.parts > 1 ? fmt::format("-k{}", config.parts) : "");
}

int staging_bytes(const Survey& survey, const Config& config) {
  const int ring = config.stages * config.stage_bytes();
  // The portable main loop is over before the epilogue starts, which then takes over its memory.
  return survey.is_hopper() ? block_bytes(survey, config) - ring : ring;
}

int tap_width(const PassSurvey& pass, std::size_t segment, int tile_columns) {
  const Segment& own = pass.pass->segments[segment];
  const int unit = tap_width_unit(own, pass.b, pass.b.lines[segment]);
  return tile_columns / static_cast<int>(own.taps.size()) / unit * unit;
}

std::vector<Config> offered_configs(const Survey& survey) {
  std::vector<Config> configs;
  for (Config config : tiles_for(survey.main_loop)) {
    if (!fits(survey, config)) continue;
    config.loaded_rows = rows_to_load(survey, config);
    const std::set<int> stages = stage_counts(survey, config);
    for (const Sharing sharing : sharings(survey, config)) {
      config.sharing = sharing;
      config.parts = 1;
      for (const int parts : part_counts(survey, config)) {
        config.parts = parts;
        for (const int count : stages) {
          config.stages = count;
          if (count >= (survey.is_hopper() ? 3 : 2)) configs.push_back(config);
        }
      }
    }
  }
  return configs;
}

}  // namespace epifuse
