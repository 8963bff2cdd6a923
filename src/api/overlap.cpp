#include "api/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <iterator>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "ir/types.h"

namespace epifuse {
namespace {

constexpr std::int64_t kSearchSteps = std::int64_t{1} << 22;

/// The multiples of `step` from 0 to `step * most`.
struct Term {
  std::int64_t step;
  std::int64_t most;

  [[nodiscard]] std::int64_t reach() const { return step * most; }
  auto operator<=>(const Term&) const = default;
};

std::int64_t reach(std::span<const Term> terms) {
  return std::transform_reduce(terms.begin(), terms.end(), std::int64_t{0}, std::plus<>(), std::mem_fn(&Term::reach));
}

/// The same sums from the fewest terms, the widest step first.
std::vector<Term> simplify(std::vector<Term> terms) {
  std::ranges::sort(terms);
  std::vector<Term> kept;
  for (const Term& term : terms) {
    if (term.reach() == 0) continue;
    const auto fills_gaps = [&](const Term& fine) {
      return term.step % fine.step == 0 && fine.reach() + fine.step >= term.step;
    };
    if (const auto fine = std::ranges::find_if(kept, fills_gaps); fine != kept.end()) {
      fine->most += term.reach() / fine->step;
    } else {
      kept.push_back(term);
    }
  }
  std::ranges::reverse(kept);
  return kept;
}

/// The leading terms add up to a multiple of their common divisor, so the others must be able to make up the rest.
bool divisors_allow(std::span<const Term> terms, std::int64_t target) {
  std::int64_t divisor = 0;
  std::int64_t rest = reach(terms);
  for (const Term& term : terms) {
    divisor = std::gcd(divisor, term.step);
    rest -= term.reach();
    if (target % divisor > rest) return false;
  }
  return true;
}

/// Whether one value of each term can add up to `target`.
Overlap search(std::span<const Term> terms, std::int64_t target, std::int64_t& steps_left) {
  if (--steps_left < 0) return Overlap::TooHard;
  if (target < 0 || target > reach(terms) || !divisors_allow(terms, target)) return Overlap::No;
  if (terms.empty()) return Overlap::Yes;
  const auto [step, most] = terms[0];
  const std::span<const Term> others = terms.subspan(1);
  const std::int64_t least = ceil_div(std::max<std::int64_t>(target - reach(others), 0), step);
  for (std::int64_t count = std::min(most, target / step); count >= least; --count) {
    if (const Overlap found = search(others, target - count * step, steps_left); found != Overlap::No) return found;
  }
  return Overlap::No;
}

Overlap can_sum_to(std::vector<Term> terms, std::int64_t target) {
  std::int64_t steps_left = kSearchSteps;
  return search(simplify(std::move(terms)), target, steps_left);
}

bool is_empty(const Tensor& tensor) { return std::ranges::count(tensor.shape, 0) > 0; }

/// Where the elements start, in bytes from the lowest.
std::vector<Term> terms_of(const Tensor& tensor) {
  std::vector<Term> terms;
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    if (tensor.shape[dim] == 1) continue;
    terms.push_back({std::abs(tensor.strides[dim]) * bytes_of(tensor.dtype), tensor.shape[dim] - 1});
  }
  return terms;
}

/// The addresses of the lowest byte and of the highest.
struct Range {
  std::uintptr_t low;
  std::uintptr_t high;

  bool operator==(const Range&) const = default;
};

Range range_of(const Tensor& tensor) {
  const int bytes = bytes_of(tensor.dtype);
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
  Range range{start, start + bytes - 1};
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    const std::int64_t span = (tensor.shape[dim] - 1) * tensor.strides[dim] * bytes;
    (span < 0 ? range.low : range.high) += span;
  }
  return range;
}

}  // namespace

Overlap overlap(const Tensor& first, const Tensor& second) {
  if (is_empty(first) || is_empty(second)) return Overlap::No;
  const Range one = range_of(first);
  const Range other = range_of(second);
  if (one.high < other.low || other.high < one.low) return Overlap::No;

  // A shared byte is some way up from the lowest of one, and the rest of the way down from the highest of the other.
  std::vector<Term> terms = terms_of(first);
  std::ranges::copy(terms_of(second), std::back_inserter(terms));
  terms.push_back({1, bytes_of(first.dtype) + bytes_of(second.dtype) - 2});
  return can_sum_to(std::move(terms), static_cast<std::int64_t>(other.high - one.low));
}

Overlap self_overlap(const Tensor& tensor) {
  if (is_empty(tensor)) return Overlap::No;
  std::vector<Term> terms = terms_of(tensor);
  std::ranges::sort(terms);
  // Of the dims in which two indices differ, one has the widest stride. It goes forward, and the finer ones either way.
  std::vector<Term> finer;
  for (const Term& widest : terms) {
    std::vector<Term> moves = finer;
    moves.push_back({widest.step, widest.most - 1});
    const Overlap found = can_sum_to(std::move(moves), reach(finer) / 2 - widest.step);
    if (found != Overlap::No) return found;
    finer.push_back({widest.step, 2 * widest.most});
  }
  return Overlap::No;
}

bool same_elements(const Tensor& first, const Tensor& second) {
  if (first.data != second.data || bytes_of(first.dtype) != bytes_of(second.dtype)) return false;
  if (first.shape == second.shape && first.strides == second.strides) return true;
  return range_of(first) == range_of(second) && simplify(terms_of(first)) == simplify(terms_of(second));
}

}  // namespace epifuse
