// How the tuner spends its time, and whom it lets win. It needs no GPU.
//
// A large GEMM holds the card at its power cap, where energy sets the speed, and a short burst flatters a hungry
// kernel. So short runs only drop the hopeless, and long ones decide. Every round runs forwards and then backwards,
// which cancels a steady drift of the clock.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace epifuse {

/// Runs a candidate for about so many seconds, and returns the mean seconds of one call.
using Measure = std::function<double(std::size_t candidate, double seconds)>;

struct Ranking {
  std::size_t winner = 0;
  /// The seconds of a call, for each candidate. The long runs' are 0 for those that had none.
  std::vector<double> short_runs;
  std::vector<double> long_runs;
};

/// Takes about `budget` seconds. Candidate 0, the cost model's choice, wins unless beaten by more than the noise.
Ranking rank_candidates(std::size_t count, double budget, const Measure& measure);

}  // namespace epifuse
