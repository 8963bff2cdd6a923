#include "lower/indexer.h"

#include <numeric>

#include "ir/types.h"

namespace epifuse {

std::int64_t Indexer::size_of(int variable) const {
  return cells_ != nullptr ? (*cells_)[variable].size : (*frames_)[frame_].digits[variable].size;
}

std::int64_t Indexer::greatest(const Affine& index) const {
  std::int64_t value = index.offset;
  for (const AffineTerm& term : index.terms) value += term.step * (size_of(term.variable) - 1);
  return value;
}

Division Indexer::divide(const Affine& index, std::int64_t unit) {
  Division parts{{index.offset / unit, {}}, {index.offset % unit, {}}};
  for (const AffineTerm& term : index.terms) {
    if (term.step >= unit) parts.quotient.terms.push_back({term.variable, term.step / unit});
    if (term.step % unit != 0) parts.remainder.terms.push_back({term.variable, term.step % unit});
  }
  const std::int64_t reach = greatest(parts.remainder);
  if (reach < unit) return parts;

  try_split(parts.remainder, unit);
  // Dividing out what all steps have in common lets the neighbours in a sweep's run share one division.
  std::int64_t common = frames_ == nullptr ? unit : 1;
  for (const AffineTerm& term : parts.remainder.terms) common = std::gcd(common, term.step);
  const std::int64_t below = parts.remainder.offset % common;
  Affine rest{parts.remainder.offset / common, parts.remainder.terms};
  for (AffineTerm& term : rest.terms) term.step /= common;
  return {parts.quotient + derive(CellKind::Quotient, rest, unit / common, reach / unit + 1),
          derive(CellKind::Remainder, rest, unit / common, unit / common) * common + below};
}

void Indexer::try_split(const Affine& remainder, std::int64_t unit) {
  if (frames_ == nullptr) return;
  const std::vector<Digit>& digits = (*frames_)[frame_].digits;
  for (const AffineTerm& term : remainder.terms) {
    if (term.variable >= std::ssize(digits) || unit % term.step != 0) continue;
    const std::int64_t inner = unit / term.step;
    const std::int64_t size = digits[term.variable].size;
    if (size > inner && size % inner == 0) frames_->split(frame_, term.variable, inner);
  }
}

Affine Indexer::derive(CellKind kind, const Affine& index, std::int64_t divisor, std::int64_t size) {
  if (cells_ == nullptr) throw Inexpressible{};
  const auto [entry, is_new] = derived_.try_emplace({kind, index, divisor, size}, static_cast<CellId>(cells_->size()));
  if (is_new) cells_->push_back({.kind = kind, .address = index, .size = size, .divisor = divisor});
  return Affine::of(entry->second);
}

Affine Indexer::restride(const Affine& index, const Shape& shape, const Shape& strides) {
  // Dims that the strides walk evenly form one run, and only the ends of runs need a division.
  Affine result;
  Affine rest = index;
  std::int64_t run_size = 1;
  std::int64_t run_stride = 0;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    if (run_size > 1 && strides[dim] != run_stride * run_size) {
      const Division parts = divide(rest, run_size);
      result = result + parts.remainder * run_stride;
      rest = parts.quotient;
      run_size = 1;
    }
    if (run_size == 1) run_stride = strides[dim];
    run_size *= shape[dim];
  }
  return result + rest * run_stride;
}

AroundDim Indexer::around(const Affine& index, const Shape& shape, int dim) {
  const std::int64_t inner_count = element_count(Shape(shape.begin() + dim + 1, shape.end()));
  const Division inner = divide(index, inner_count);
  const Division outer = divide(inner.quotient, shape[dim]);
  return {outer.quotient, outer.remainder, inner.remainder, inner_count};
}

Affine Indexer::clamp(const Affine& index, std::int64_t size) {
  if (index.offset >= 0 && greatest(index) < size) return index;
  return size == 1 ? Affine{} : derive(CellKind::Clamp, index, 1, size);
}

Affine Indexer::checked(CellId value, std::int64_t least, std::int64_t size) {
  const auto [entry, is_new] =
      derived_.try_emplace({CellKind::Index, Affine::of(value), least, size}, static_cast<CellId>(cells_->size()));
  if (is_new) cells_->push_back({.kind = CellKind::Index, .operands = {value}, .size = size, .least = least});
  return Affine::of(entry->second);
}

}  // namespace epifuse
