#include "lower/affine.h"

#include <algorithm>

namespace epifuse {

Affine Affine::of(int variable, std::int64_t step) { return Affine{0, {{variable, 1}}} * step; }

std::int64_t Affine::step_of(int variable) const {
  const auto term = std::ranges::find(terms, variable, &AffineTerm::variable);
  return term == terms.end() ? 0 : term->step;
}

Affine operator+(const Affine& left, const Affine& right) {
  Affine sum = left + right.offset;
  for (const AffineTerm& term : right.terms) {
    const auto place = std::ranges::lower_bound(sum.terms, term.variable, {}, &AffineTerm::variable);
    if (place == sum.terms.end() || place->variable != term.variable) {
      sum.terms.insert(place, term);
    } else {
      place->step += term.step;
      if (place->step == 0) sum.terms.erase(place);
    }
  }
  return sum;
}

Affine operator+(Affine left, std::int64_t right) {
  left.offset += right;
  return left;
}

Affine operator*(Affine left, std::int64_t right) {
  if (right == 0) return {};
  left.offset *= right;
  for (AffineTerm& term : left.terms) term.step *= right;
  return left;
}

}  // namespace epifuse
