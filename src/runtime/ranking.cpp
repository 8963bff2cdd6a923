#include "runtime/ranking.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace epifuse {
namespace {

// Shares of the budget. An idle card starts on a boosted clock, which the warm-up spends.
constexpr double kWarmUp = 0.15;
constexpr double kShortRound = 0.2;
constexpr double kLongRound = 0.65;

/// How far behind the best of the short round a candidate may be and still go on.
constexpr double kClose = 1.06;
constexpr double kCloseForFirstChoice = 1.12;
constexpr std::size_t kMostChallengers = 3;

constexpr double kLeastNoise = 0.005;
constexpr double kMostNoise = 0.02;

struct Runs {
  double forwards = 0;
  double backwards = 0;

  [[nodiscard]] double mean() const { return (forwards + backwards) / 2; }
};

std::vector<Runs> run_round(const std::vector<std::size_t>& field, double seconds, const Measure& measure) {
  const double each = seconds / static_cast<double>(2 * field.size());
  std::vector<Runs> runs(field.size());
  for (std::size_t i = 0; i < field.size(); ++i) runs[i].forwards = measure(field[i], each);
  for (std::size_t i = field.size(); i-- > 0;) runs[i].backwards = measure(field[i], each);
  return runs;
}

/// The first choice leads, if it is among them.
std::vector<std::size_t> finalists(const std::vector<double>& seconds) {
  const double best = *std::min_element(seconds.begin(), seconds.end());
  std::vector<std::size_t> field;
  for (std::size_t i = 1; i < seconds.size(); ++i) {
    if (seconds[i] <= best * kClose) field.push_back(i);
  }
  std::stable_sort(field.begin(), field.end(), [&](std::size_t a, std::size_t b) { return seconds[a] < seconds[b]; });
  field.resize(std::min(field.size(), kMostChallengers));
  if (seconds[0] <= best * kCloseForFirstChoice) field.insert(field.begin(), 0);
  return field;
}

/// The noise is what the two directions disagree by.
bool clearly_beats(const Runs& challenger, const Runs& holder) {
  const double disagreement = challenger.forwards / holder.forwards - challenger.backwards / holder.backwards;
  const double noise = std::clamp(std::abs(disagreement) / 2, kLeastNoise, kMostNoise);
  return challenger.mean() < holder.mean() * (1 - noise);
}

}  // namespace

Ranking rank_candidates(std::size_t count, double budget, const Measure& measure) {
  Ranking ranking{.long_runs = std::vector<double>(count)};
  std::vector<std::size_t> field(count);
  std::iota(field.begin(), field.end(), 0);
  if (count > 1) measure(0, budget * kWarmUp);
  for (const Runs& runs : run_round(field, budget * kShortRound, measure)) ranking.short_runs.push_back(runs.mean());

  field = finalists(ranking.short_runs);
  ranking.winner = field[0];
  if (field.size() == 1) return ranking;

  const std::vector<Runs> runs = run_round(field, budget * kLongRound, measure);
  std::size_t best = 0;
  for (std::size_t i = 0; i < field.size(); ++i) {
    ranking.long_runs[field[i]] = runs[i].mean();
    if (runs[i].mean() < runs[best].mean()) best = i;
  }
  if (field[0] != 0 || clearly_beats(runs[best], runs[0])) ranking.winner = field[best];
  return ranking;
}

}  // namespace epifuse
