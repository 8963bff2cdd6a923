// Indices and addresses: an offset, plus a step for each digit.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace epifuse {

struct AffineTerm {
  int variable = 0;
  std::int64_t step = 0;

  auto operator<=>(const AffineTerm&) const = default;
};

struct Affine {
  std::int64_t offset = 0;
  /// Ordered by variable, and no step is zero.
  std::vector<AffineTerm> terms;

  static Affine of(int variable, std::int64_t step = 1);

  [[nodiscard]] std::int64_t step_of(int variable) const;
  [[nodiscard]] bool uses(int variable) const { return step_of(variable) != 0; }

  auto operator<=>(const Affine&) const = default;
};

Affine operator+(const Affine& left, const Affine& right);
Affine operator+(Affine left, std::int64_t right);
Affine operator*(Affine left, std::int64_t right);

}  // namespace epifuse
