// The tuner's judgement, on a simulated card, and the runs that an export stores.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <random>

#include "export/runs.h"
#include "runtime/agreement.h"
#include "runtime/ranking.h"
#include "runtime/tuning_record.h"

namespace epifuse {
namespace {

using testing::DoubleEq;
using testing::ElementsAre;
using testing::Pointwise;

/// Runs of less than `kBurst` seconds see `burst`, and longer ones `sustained`. The clock sinks steadily by `drift`,
/// and loses `dip` for a third of each second.
struct Card {
  static constexpr double kBurst = 0.1;

  std::vector<double> sustained;
  std::vector<double> burst = sustained;
  double drift = 0;
  double dip = 0;
  double elapsed = 0;

  [[nodiscard]] double time_in_dips() const {
    return std::floor(elapsed) / 3 + std::min(std::fmod(elapsed, 1), 1.0 / 3);
  }

  Ranking rank() {
    return rank_candidates(sustained.size(), 4, [&](std::size_t candidate, double seconds) {
      const double before = time_in_dips();
      elapsed += seconds;
      const double slowdown = 1 + drift * (elapsed - seconds / 2) + dip * (time_in_dips() - before) / seconds;
      return (seconds < kBurst ? burst : sustained)[candidate] * slowdown * 1e-6;
    });
  }
};

TEST(Ranking, TheFastestWinsWithinTheBudget) {
  Card card{{100, 130, 97, 200, 99}};
  const Ranking ranking = card.rank();
  EXPECT_EQ(ranking.winner, 2);
  EXPECT_THAT(ranking.long_runs, Pointwise(DoubleEq(), {100e-6, 0.0, 97e-6, 0.0, 99e-6}));
  EXPECT_LE(card.elapsed, 4);
}

TEST(Ranking, TheFirstChoiceKeepsATie) { EXPECT_EQ((Card{{100, 99.7, 99}}.rank().winner), 0); }

TEST(Ranking, AClearWinnerNeedsNoLongRuns) {
  Card card{{100, 150, 70}};
  EXPECT_EQ(card.rank().winner, 2);
  EXPECT_LT(card.elapsed, 1);
}

TEST(Ranking, LongRunsOverruleAFlatteringBurst) {
  EXPECT_EQ((Card{.sustained = {104, 106, 100}, .burst = {100, 95, 99}}.rank().winner), 2);
}

TEST(Ranking, ADriftingClockFavoursNobody) {
  for (const double drift : {-0.1, 0.1}) {
    EXPECT_EQ((Card{.sustained = {100, 100, 100}, .drift = drift}.rank().winner), 0);
    EXPECT_EQ((Card{.sustained = {100, 101, 97}, .drift = drift}.rank().winner), 2);
  }
}

TEST(Ranking, ASwingingClockFavoursNobody) {
  for (const double start : {0.0, 0.2, 0.4, 0.6, 0.8}) {
    EXPECT_EQ((Card{.sustained = {100, 101, 102, 103}, .dip = 0.15, .elapsed = start}.rank().winner), 0);
    EXPECT_EQ((Card{.sustained = {100, 99, 103, 98}, .dip = 0.15, .elapsed = start}.rank().winner), 3);
  }
}

Samples noisy(DType dtype, double error) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<double> normal;
  Sample sample{dtype, std::vector<double>(8000)};
  for (double& value : sample.values) value = 100 * normal(random) + 100 * error * normal(random);
  return {sample};
}

TEST(Agreement, AllowsRoundingAndNoMore) {
  EXPECT_TRUE(agree(noisy(DType::BFloat16, 0), noisy(DType::BFloat16, 0.004)));
  EXPECT_FALSE(agree(noisy(DType::BFloat16, 0), noisy(DType::BFloat16, 0.05)));
}

TEST(Agreement, AllowsAFewJumpsButNotAnUnwrittenStretch) {
  const Samples good = noisy(DType::Float32, 0);
  Samples other = good;
  other[0].values[5] += 1000;
  EXPECT_TRUE(agree(good, other));
  std::fill_n(other[0].values.begin(), 16, std::nan(""));
  EXPECT_FALSE(agree(good, other));
  EXPECT_TRUE(agree(other, other));
}

TEST(Agreement, TheMajorityOutvotesTheFirstChoice) {
  const Samples right = {{DType::Float32, {1}}};
  const Samples wrong = {{DType::Float32, {std::numeric_limits<double>::infinity()}}};
  EXPECT_THAT(find_majority({wrong, right, right}), ElementsAre(false, true, true));
  EXPECT_THAT(find_majority({right, wrong}), ElementsAre(true, false));
}

TEST(Buckets, ArePowersOfTwoAndThenQuarters) {
  std::vector<std::int64_t> buckets;
  for (const std::int64_t size : {1, 3, 129, 256, 257, 4096, 4097, 4608}) buckets.push_back(size_bucket(size));
  EXPECT_THAT(buckets, ElementsAre(1, 4, 256, 256, 320, 4096, 5120, 5120));
}

std::int64_t look_up(const aot::Runs& runs, std::int64_t x) {
  const auto& run = *std::prev(std::ranges::upper_bound(runs.runs(), x, {}, &aot::Run::first));
  return run.value + (x - run.first) * run.slope;
}

TEST(Runs, AreExactAndFew) {
  const std::vector<std::pair<std::int64_t (*)(std::int64_t), std::size_t>> cases = {
      {[](std::int64_t x) { return 6144 * x + 5; }, 1},
      {[](std::int64_t x) { return (x + 127) / 128; }, 9},
      {[](std::int64_t x) { return x * x; }, 500},
      {[](std::int64_t x) { return x % 2 == 0 ? INT64_MIN : INT64_MAX; }, 1000}};
  for (const auto& [function, most] : cases) {
    for (const std::int64_t step : {1, 7}) {
      aot::Runs runs;
      for (std::int64_t x = 1; x <= 1000; x += step) runs.add(x, function(x));
      for (std::int64_t x = 1; x <= 1000; x += step) ASSERT_EQ(look_up(runs, x), function(x));
      EXPECT_LE(runs.runs().size(), most);
    }
  }
}

}  // namespace
}  // namespace epifuse
