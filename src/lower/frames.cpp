#include "lower/frames.h"

#include <algorithm>

#include "ir/types.h"

namespace epifuse {
namespace {

// Past these a program is so fragmented that a pass through memory serves it better.
constexpr int kMostFrames = 32;
constexpr int kMostRefinements = 256;

template <class Change>
void change_indices(Frame& frame, Change change) {
  change(frame.row);
  for (Affine& strip : frame.strips) change(strip);
}

void renumber(Affine& index, int after, int by) {
  for (AffineTerm& term : index.terms) term.variable += term.variable > after ? by : 0;
}

/// The part of `frame` where `digit` runs over `size` values from `first` on.
Frame part_of(Frame frame, int digit, std::int64_t first, std::int64_t size) {
  frame.digits[digit].size = size;
  change_indices(frame, [&](Affine& index) {
    const std::int64_t step = index.step_of(digit);
    index.offset += first * step;
    if (size > 1) return;
    index = index + Affine::of(digit, -step);
    renumber(index, digit, -1);
  });
  if (size == 1) frame.digits.erase(frame.digits.begin() + digit);
  return frame;
}

}  // namespace

int Frame::row_digits() const { return static_cast<int>(std::ranges::count(digits, Axis::Row, &Digit::axis)); }

bool Frame::has_rows_of(const Frame& other) const {
  return row == other.row && std::equal(digits.begin(), digits.begin() + row_digits(), other.digits.begin());
}

Frames::Frames(const Product& product) : ragged_(product.ragged) {
  const Shape& rows = product.rows;
  if (element_count(rows) == 0) return;

  // Dims that all operands walk evenly become one digit, so a 3-D A with a 2-D B is one tall GEMM.
  std::vector<Shape> strides;
  for (const Stretch& stretch : product.stretches) {
    strides.push_back(stretch.a.strides);
    for (const std::optional<Factor>& b : stretch.b) {
      if (b) strides.emplace_back(b->strides)[rows.size() - 1] = 0;
    }
  }
  Frame frame;
  std::size_t outer = 0;
  for (std::size_t dim = 0; dim < rows.size(); ++dim) {
    if (rows[dim] == 1) continue;
    const bool joins = ragged_ == Ragged::None && !frame.digits.empty() &&
                       frame.digits.back().size * rows[dim] <= kMostTiledRows &&
                       std::ranges::all_of(strides, [&](const Shape& s) { return s[outer] == s[dim] * rows[dim]; });
    if (!joins) frame.digits.push_back({Axis::Row, 1});
    frame.digits.back().size *= rows[dim];
    outer = dim;
  }
  for (int digit = 0; digit < frame.row_digits(); ++digit) {
    frame.row = frame.row * frame.digits[digit].size + Affine::of(digit);
  }
  for (int block = 0; block < product.blocks(); ++block) {
    const std::int64_t start = product.block_starts[block];
    const std::int64_t width = product.block_starts[block + 1] - start;
    if (width == 0) continue;
    Frame& own = frames_.emplace_back(frame);
    own.strips = {(width > 1 ? Affine::of(frame.row_digits()) : Affine{}) + start};
    if (width > 1) own.digits.push_back({Axis::Column, width});
  }
}

void Frames::spend_refinement() {
  if (++refinements_ > kMostRefinements) throw Inexpressible{};
}

void Frames::check_groups(Axis axis, bool is_cut) const {
  // Offsets count all the rows. With ragged K, the operands' tensor maps have no dim left for another digit.
  if (ragged_ == Ragged::K || (ragged_ == Ragged::Rows && axis == Axis::Row && is_cut)) throw Inexpressible{};
}

void Frames::split(int frame, int digit, std::int64_t inner) {
  check_groups(frames_[frame].digits[digit].axis, false);
  spend_refinement();
  const Frame before = frames_[frame];
  const Digit whole = before.digits[digit];
  for (int i = 0; i < size(); ++i) {
    // Frames with the same rows keep the same row digits, so that they can share a kernel.
    if (i != frame && !(whole.axis == Axis::Row && frames_[i].has_rows_of(before))) continue;
    frames_[i].digits[digit].size /= inner;
    frames_[i].digits.insert(frames_[i].digits.begin() + digit + 1, {whole.axis, inner});
    change_indices(frames_[i], [&](Affine& index) {
      const std::int64_t step = index.step_of(digit);
      renumber(index, digit, 1);
      index = index + Affine::of(digit, step * (inner - 1)) + Affine::of(digit + 1, step);
    });
  }
  throw Restart{};
}

void Frames::cut(int frame, int digit, std::int64_t at) {
  check_groups(frames_[frame].digits[digit].axis, true);
  spend_refinement();
  if (size() >= kMostFrames) throw Inexpressible{};
  const Frame whole = frames_[frame];
  frames_[frame] = part_of(whole, digit, 0, at);
  frames_.insert(frames_.begin() + frame + 1, part_of(whole, digit, at, whole.digits[digit].size - at));
  throw Restart{};
}

void Frames::cut_at(int frame, const Affine& coordinate, std::int64_t bound) {
  const AffineTerm outermost = std::ranges::max(coordinate.terms, {}, &AffineTerm::step);
  const std::int64_t size = frames_[frame].digits[outermost.variable].size;
  std::int64_t inner_reach = 0;
  for (const AffineTerm& term : coordinate.terms) {
    if (term != outermost) inner_reach += term.step * (frames_[frame].digits[term.variable].size - 1);
  }
  // This many values of the digit lie wholly below the bound. If none does, the first is taken off to be cut further.
  const std::int64_t below = ceil_div(bound - coordinate.offset - inner_reach, outermost.step);
  cut(frame, outermost.variable, std::clamp<std::int64_t>(below, 1, size - 1));
}

void Frames::merge(int first, int second) {
  spend_refinement();
  std::vector<Affine>& strips = frames_[first].strips;
  strips.insert(strips.end(), frames_[second].strips.begin(), frames_[second].strips.end());
  std::ranges::sort(strips);
  frames_.erase(frames_.begin() + second);
  throw Restart{};
}

}  // namespace epifuse
