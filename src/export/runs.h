// Integers that depend on M, stored as the stretches over which they are linear.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

namespace epifuse::aot {

/// From `first` up to the next run's, the value at `x` is `value + (x - first) * slope`.
struct Run {
  std::int64_t first = 0;
  std::int64_t value = 0;
  std::int64_t slope = 0;

  auto operator<=>(const Run&) const = default;
};

/// Exact at every point that was added, and anything between them.
class Runs {
 public:
  /// `x` is above every earlier one.
  void add(std::int64_t x, std::int64_t value);

  [[nodiscard]] std::span<const Run> runs() const { return runs_; }
  [[nodiscard]] bool is_constant() const { return runs_.size() == 1 && runs_[0].slope == 0; }

 private:
  std::vector<Run> runs_;
  /// A run's second point sets its slope.
  bool last_has_slope_ = false;
};

}  // namespace epifuse::aot
