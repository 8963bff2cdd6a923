// How the tuner spends its time, and whom it lets win. It needs no GPU.
//
// A large GEMM holds the card at its power cap, where the clock swings by a tenth about once a second and energy sets
// the speed. Brief runs in turn share one clock: they are precise, but flatter a hungry kernel. Long runs are fair, but
// noisy. So the cost model's choice yields only to a candidate that wins both ways.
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

/// Takes at most about `budget` seconds. Candidate 0, the cost model's choice, wins unless beaten by more than the
/// noise.
Ranking rank_candidates(std::size_t count, double budget, const Measure& measure);

}  // namespace epifuse
