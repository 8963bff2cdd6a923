#include "emit/cutlass/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "ir/types.h"

namespace epifuse::evt {
namespace {

// In the order of Schedule.
constexpr std::array<std::string_view, 3> kSchedules = {"cooperative", "ping-pong", "stream-k"};

/// Of a thread's 232 registers, the epilogue needs the rest.
constexpr int kMostAccumulators = 192;

void require(bool condition, std::string_view what, std::string_view given) {
  if (!condition) throw Error(fmt::format("CUTLASS configuration: {}, not '{}'", what, given));
}

std::map<std::string_view, std::string_view> split_choices(std::string_view choices) {
  std::map<std::string_view, std::string_view> values;
  while (!choices.empty()) {
    const std::string_view choice = choices.substr(0, choices.find(','));
    choices.remove_prefix(std::min(choice.size() + 1, choices.size()));
    if (choice.empty()) continue;
    const std::string_view key = choice.substr(0, choice.find('='));
    require(key != choice && (key == "tile" || key == "cluster" || key == "schedule"),
            "a choice is tile=MxN, cluster=MxN or schedule=NAME", choice);
    values[key] = choice.substr(key.size() + 1);
  }
  return values;
}

bool parse_size(std::string_view text, int& size) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
  return error == std::errc() && end == text.data() + text.size();
}

void parse_pair(std::string_view text, int& m, int& n) {
  const std::size_t cross = text.find('x');
  require(
      cross != std::string_view::npos && parse_size(text.substr(0, cross), m) && parse_size(text.substr(cross + 1), n),
      "a tile or cluster is MxN, as in 128x256 or 2x1", text);
}

/// Promoted fp8 sums are held twice.
int accumulators(const Config& config, bool promoted) {
  return config.tile_m * config.tile_n / (config.is_cooperative() ? 256 : 128) * (promoted ? 2 : 1);
}

void check(const Config& config, bool promoted) {
  const std::string given = describe(config);
  const auto is_one_of = [](int value, std::array<int, 3> allowed) { return std::ranges::count(allowed, value) > 0; };
  require(
      is_one_of(config.tile_m, {64, 128, 256}) && config.tile_n % 64 == 0 && config.tile_n > 0 && config.tile_n <= 256,
      "a tile has 64, 128 or 256 rows, and 64, 128, 192 or 256 columns", given);
  require(config.tile_m >= 128 || !config.is_cooperative(), "only ping-pong takes a tile of 64 rows", given);
  require(accumulators(config, promoted) <= kMostAccumulators, "a tile must fit in registers: try a smaller one",
          given);
  require(is_one_of(config.cluster_m, {1, 2, 4}) && is_one_of(config.cluster_n, {1, 2, 4}) &&
              config.cluster_m * config.cluster_n <= 8,
          "a cluster has 1, 2 or 4 blocks each way, and 8 at most", given);
}

}  // namespace

Config make_config(std::string_view choices, DType operands, const Options& options) {
  const bool is_fp8 = is_floating(operands) && bytes_of(operands) == 1;
  const bool promoted = is_fp8 && !options.fast_accum;
  const auto values = split_choices(choices);
  Config config{.fast_accum = is_fp8 && options.fast_accum};
  if (values.contains("tile")) parse_pair(values.at("tile"), config.tile_m, config.tile_n);
  if (values.contains("cluster")) parse_pair(values.at("cluster"), config.cluster_m, config.cluster_n);
  if (values.contains("schedule")) {
    const auto* found = std::ranges::find(kSchedules, values.at("schedule"));
    require(found != kSchedules.end(), "a schedule is cooperative, ping-pong or stream-k", values.at("schedule"));
    config.schedule = static_cast<Schedule>(found - kSchedules.begin());
    if (!values.contains("tile") && promoted && !config.is_cooperative()) config.tile_m = 64;
  } else if (config.tile_m > 64 && (promoted || config.tile_m > 128 || config.tile_n > 128)) {
    config.schedule = Schedule::Cooperative;
  }
  check(config, promoted);
  return config;
}

std::string describe(const Config& config) {
  return fmt::format("tile={}x{},cluster={}x{},schedule={}", config.tile_m, config.tile_n, config.cluster_m,
                     config.cluster_n, kSchedules.at(static_cast<std::size_t>(config.schedule)));
}

}  // namespace epifuse::evt
