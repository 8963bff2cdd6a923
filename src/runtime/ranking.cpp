#include "runtime/ranking.h"

#include <algorithm>
#include <numeric>

namespace epifuse {
namespace {

// Shares of the budget. An idle card starts on a boosted clock, which the warm-up spends. Of the default budget, a
// finalist's two long runs together cover one swing of the clock, in its two halves.
constexpr double kWarmUp = 0.08;
constexpr double kShortRound = 0.12;
constexpr double kLongRun = 0.125;

constexpr double kMostPasses = 12;
constexpr std::size_t kMostChallengers = 2;
/// How far behind the best of the short round a candidate may be and still go on.
constexpr double kClose = 1.06;
constexpr double kCloseForFirstChoice = 1.12;
/// A challenger has to take less than these shares of the first choice's time. Long runs are the noisier.
constexpr double kFasterInShortRound = 0.995;
constexpr double kFasterInLongRuns = 0.985;

/// Each of the field runs once, and every other pass goes backwards.
std::vector<double> run_pass(const std::vector<std::size_t>& field, int pass, double seconds, const Measure& measure) {
  std::vector<double> runs(field.size());
  for (std::size_t turn = 0; turn < field.size(); ++turn) {
    const std::size_t i = pass % 2 == 0 ? turn : field.size() - 1 - turn;
    runs[i] = measure(field[i], seconds);
  }
  return runs;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

/// Within a pass the clock hardly moves, so candidates are compared pass by pass.
std::vector<double> run_short_round(std::size_t count, double seconds, double call_seconds, const Measure& measure) {
  std::vector<std::size_t> field(count);
  std::iota(field.begin(), field.end(), 0);
  const double each = seconds / static_cast<double>(count);
  const int passes = static_cast<int>(std::clamp(each / call_seconds, 2.0, kMostPasses));
  std::vector<double> first;
  std::vector<std::vector<double>> ratios(count);
  for (int pass = 0; pass < passes; ++pass) {
    const std::vector<double> runs = run_pass(field, pass, each / passes, measure);
    first.push_back(runs[0]);
    for (const std::size_t i : field) ratios[i].push_back(runs[i] / runs[0]);
  }
  std::vector<double> typical(count);
  for (const std::size_t i : field) typical[i] = median(first) * median(ratios[i]);
  return typical;
}

/// The first choice leads, if it is among them. It is the one that knows of energy, so only faster ones challenge it.
std::vector<std::size_t> finalists(const std::vector<double>& seconds) {
  const double best = std::ranges::min(seconds);
  std::vector<std::size_t> field;
  for (std::size_t i = 1; i < seconds.size(); ++i) {
    if (seconds[i] <= best * kClose && seconds[i] < seconds[0] * kFasterInShortRound) field.push_back(i);
  }
  std::ranges::stable_sort(field, {}, [&](std::size_t i) { return seconds[i]; });
  while (field.size() > kMostChallengers) field.pop_back();
  if (seconds[0] <= best * kCloseForFirstChoice) field.insert(field.begin(), 0);
  return field;
}

}  // namespace

Ranking rank_candidates(std::size_t count, double budget, const Measure& measure) {
  const double call_seconds = measure(0, count > 1 ? budget * kWarmUp : 0);
  Ranking ranking{.short_runs = run_short_round(count, budget * kShortRound, call_seconds, measure),
                  .long_runs = std::vector<double>(count)};
  const std::vector<std::size_t> field = finalists(ranking.short_runs);
  ranking.winner = field[0];
  if (field.size() == 1) return ranking;

  const std::vector<double> forwards = run_pass(field, 0, budget * kLongRun, measure);
  const std::vector<double> backwards = run_pass(field, 1, budget * kLongRun, measure);
  for (std::size_t i = 0; i < field.size(); ++i) ranking.long_runs[field[i]] = std::midpoint(forwards[i], backwards[i]);
  ranking.winner = std::ranges::min(
      field, {}, [&](std::size_t i) { return ranking.long_runs[i] * (i == 0 ? kFasterInLongRuns : 1); });
  return ranking;
}

}  // namespace epifuse
