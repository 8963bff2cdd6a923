// The division of the product into frames, which lowering refines until every view of the product is affine.
//
// A refinement renumbers frames and digits, and so voids all that was worked out from them. Each therefore throws
// Restart, and lowering begins again. A typical program needs none, and RoPE three or four.
#pragma once

#include <cstdint>
#include <exception>
#include <vector>

#include "ir/problem.h"
#include "lower/cells.h"

namespace epifuse {

struct Restart : std::exception {};

/// Digits cannot express what was asked. The node concerned is then computed outside the tiles.
struct Inexpressible : std::exception {};

/// The elements of the product at `row` and at each of `strips`, for all values of `digits`. None has size 1.
struct Frame {
  std::vector<Digit> digits;
  /// Counts through all batches.
  Affine row;
  std::vector<Affine> strips;

  [[nodiscard]] int row_digits() const;
  [[nodiscard]] bool has_rows_of(const Frame& other) const;
  /// Whether a thread of one could stand in for a thread of the other.
  [[nodiscard]] bool congruent(const Frame& other) const { return digits == other.digits && row == other.row; }
};

/// Together the frames hold each element of the product once. Each block starts as one, so no strip spans two.
class Frames {
 public:
  explicit Frames(const Product& product);

  [[nodiscard]] int size() const { return static_cast<int>(frames_.size()); }
  const Frame& operator[](int frame) const { return frames_[frame]; }

  /// Makes two digits of one, the inner of size `inner`, which divides it.
  [[noreturn]] void split(int frame, int digit, std::int64_t inner);
  /// Makes two frames of one: where `digit` is below `at`, and the rest.
  [[noreturn]] void cut(int frame, int digit, std::int64_t at);
  /// Cuts towards frames in which `coordinate` is wholly below `bound`, or wholly not. It must now be both.
  [[noreturn]] void cut_at(int frame, const Affine& coordinate, std::int64_t bound);
  /// Makes one frame of two congruent ones.
  [[noreturn]] void merge(int first, int second);

 private:
  void spend_refinement();
  /// Throws Inexpressible if the groups would no longer find their tiles.
  void check_groups(Axis axis, bool is_cut) const;

  std::vector<Frame> frames_;
  Ragged ragged_;
  int refinements_ = 0;
};

}  // namespace epifuse
