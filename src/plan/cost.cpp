#include "plan/cost.h"

#include <algorithm>
#include <cmath>

#include "ir/types.h"
#include "plan/schedule.h"

namespace epifuse {
namespace {

constexpr double kClocksPerMicrosecond = 1700;
constexpr double kMemoryBytesPerClock = 1700;
constexpr double kBytesPerClockForOneSm = 32;

/// Times are in clocks.
class Estimate {
 public:
  Estimate(const Survey& survey, const PassSurvey& pass, const Config& config)
      : survey_(survey), pass_(pass), config_(config), schedule_(make_schedule(survey, pass, config)) {
    for (std::size_t i = 0; i < pass.traffic.size(); ++i) {
      const double share = static_cast<double>(schedule_.segment_starts[i + 1] - schedule_.segment_starts[i]) /
                           static_cast<double>(schedule_.column_tiles);
      const double cells = share * config.rows() * tap_width(pass, i, config.columns);
      tile_issues_ += cells * (pass.traffic[i].cost + 1) / 128;
      tile_bytes_ += cells * pass.traffic[i].bytes;
      registers_ = std::max(registers_, pass.traffic[i].registers);
      slot_bytes_ = std::max(slot_bytes_, 1024 * pass.traffic[i].bytes);
    }
  }

  [[nodiscard]] double clocks() const {
    const auto workers = static_cast<double>(schedule_.workers);
    const double waves = std::ceil(static_cast<double>(schedule_.whole_items) / workers);
    const bool splits = schedule_.items > schedule_.whole_items;
    const double main_loop = static_cast<double>(survey_.steps) * step();
    const double epilogue = this->epilogue();
    const double tile =
        config_.is_ping_pong ? std::max(main_loop, (main_loop + epilogue) / 2) + 0.15 * epilogue : main_loop + epilogue;
    double busy = waves * tile + (config_.is_ping_pong ? epilogue : 0);
    if (splits) busy += main_loop / config_.parts + gathering() + (config_.is_ping_pong ? 0 : epilogue);
    const double memory = this->memory();
    return std::pow(std::pow(busy, 4) + std::pow(memory, 4), 0.25) + (config_.cluster() > 1 ? 600 : 0);
  }

 private:
  /// By arithmetic, not yet by measurement. A warp's patch is as kernels/portable.cuh cuts it.
  [[nodiscard]] double portable_step() const {
    const bool is_fma = pass_.a.dtype == DType::Float32 && !survey_.is_tf32;
    const double multiplying = config_.rows() * config_.columns / (is_fma ? 3.5 : 21.0);
    const int patch_lines = std::min(16 * config_.slabs + config_.columns, 32 * config_.slabs + config_.columns / 2);
    const double clocks =
        0.7 * multiplying + 0.5 * config_.warps() * patch_lines + 0.8 * (config_.rows() + config_.columns);
    const double blocks = std::min<double>(config_.blocks_per_sm,
                                           std::ceil(static_cast<double>(schedule_.items) / survey_.multiprocessors));
    // A scheduler with one warp has nothing to issue while that one waits.
    return std::max(clocks * (blocks * config_.teams == 1 ? 1.25 : blocks), 1200.0 / (config_.stages - 1));
  }

  [[nodiscard]] double step() const {
    if (!survey_.is_hopper()) return portable_step();
    const int slabs = config_.rows() / kSlabRows;
    const double tensor = 2.0 * slabs * config_.columns;
    const double shared_lines = slabs * (kSlabRows + config_.columns) + config_.loaded_rows + config_.columns;
    const double l2_lines = config_.loaded_rows / (config_.sharing == Sharing::A ? 2.0 : 1.0) +
                            config_.columns / (config_.sharing == Sharing::B ? 2.0 : 1.0);
    const double clocks = 0.7 * tensor + 0.25 * shared_lines + 0.7 * l2_lines;
    const double concurrent = std::min<double>(
        config_.blocks_per_sm, std::ceil(static_cast<double>(schedule_.items) / survey_.multiprocessors));
    return std::max({clocks * concurrent, 1200.0 / (config_.stages - 1), 100.0}) *
           (config_.stages < 4 ? 1.05 : 1);
  }

  [[nodiscard]] double epilogue() const {
    const int spare = 232 - config_.slabs * config_.columns / 2 - 20;
    const double spills = registers_ > spare ? 1 + (registers_ - spare) / 16.0 : 1;
    const double cramped = 2 * slot_bytes_ * config_.warps() > staging_bytes(survey_, config_) ? 1.3 : 1;
    return 500 + (tile_issues_ * (config_.teams_in_tile() == 1 ? 1.5 : 1.2) * spills + tile_bytes_ / 64) * cramped;
  }

  [[nodiscard]] double gathering() const {
    const double rows = std::min<double>(config_.rows(), static_cast<double>(pass_.rows.inner_count));
    return 4000 + (config_.parts + 1) * (300 + rows * config_.columns * 4 / kBytesPerClockForOneSm);
  }

  [[nodiscard]] double memory() const {
    const double tiles =
        static_cast<double>(pass_.rows.outer_count * pass_.rows.inner_count * schedule_.column_tiles) / config_.rows();
    const double active =
        std::min<double>(survey_.multiprocessors, static_cast<double>(schedule_.items * config_.cluster()));
    return (schedule_.operand_bytes + tiles * tile_bytes_) /
           std::min(kMemoryBytesPerClock, active * kBytesPerClockForOneSm);
  }

  const Survey& survey_;
  const PassSurvey& pass_;
  const Config& config_;
  Schedule schedule_;
  /// For one tile's epilogue: each scheduler's issue slots, and bytes of global memory.
  double tile_issues_ = 0;
  double tile_bytes_ = 0;
  int registers_ = 0;
  int slot_bytes_ = 0;
};

}  // namespace

double estimate_microseconds(const Survey& survey, const Config& config) {
  double clocks = 0;
  for (const PassSurvey& pass : survey.passes) clocks += Estimate(survey, pass, config).clocks();
  return clocks / kClocksPerMicrosecond;
}

std::vector<Config> ranked_configs(const Survey& survey) {
  std::vector<std::pair<double, Config>> timed;
  for (const Config& config : offered_configs(survey))
    timed.emplace_back(estimate_microseconds(survey, config), config);
  std::ranges::stable_sort(timed, {}, &std::pair<double, Config>::first);
  std::vector<Config> configs;
  configs.reserve(timed.size());
  for (const auto& entry : timed) configs.push_back(entry.second);
  return configs;
}

}  // namespace epifuse
