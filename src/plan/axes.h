// How digits are laid along the sides of tiles, and when a rectangle of a tile is a rectangle in memory.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/problem.h"
#include "lower/cells.h"

namespace epifuse {

/// The widest swizzle, and so the most bytes of a box's inner dim.
constexpr int kSwizzleBytes = 128;

/// Position p along the side has outer number p / pitch and inner number p % pitch, which are then read as digits.
/// For rows the outer number is the batch, and each batch starts a new tile.
struct AxisLayout {
  std::vector<int> outer;
  std::vector<int> inner;
  std::int64_t outer_count = 1;
  std::int64_t inner_count = 1;
  /// `inner_count` rounded up to whole fragments. 0 for rows, and for columns that are all inner and have no window.
  std::int64_t pitch = 0;
  /// Whether a tile may start and end at any position, as with groups of rows.
  bool is_ragged = false;

  [[nodiscard]] std::int64_t length() const { return pitch == 0 ? inner_count : outer_count * pitch; }
};

AxisLayout row_layout(const Gemm& lowered);
AxisLayout column_layout(const Segment& segment);

/// One strided dim: the innermost digits of an axis, as far as an address walks them evenly.
struct BoxDim {
  std::int64_t stride = 0;
  std::int64_t count = 1;
  /// The coordinate in the dim.
  Affine position;
  /// A box stays inside the dim if its side divides this. 0 allows any side.
  std::int64_t box_divisor = 0;
};

BoxDim coalesce(const std::vector<Digit>& digits, const AxisLayout& axis, const Affine& address);

/// Memory as three dims, of which the first is contiguous. Whatever digits are in neither of the first two make up the
/// third, which counts in units of their strides' greatest common divisor.
struct BoxView {
  Buffer buffer;
  DType dtype = DType::Float32;
  std::int64_t offset = 0;
  BoxDim inner;
  BoxDim middle;
  Affine outer;
  std::int64_t outer_stride = 0;
  std::int64_t outer_count = 1;
  /// What each group of rows adds to `outer`.
  std::int64_t group_step = 0;
};

/// `address` has only digits for variables.
BoxView make_view(const std::vector<Digit>& digits, Buffer buffer, DType dtype, const Affine& address,
                  const BoxDim& inner, const BoxDim& middle);

/// The most bytes, up to 16, that the start of every inner dim is a multiple of.
int inner_alignment(const Problem& problem, const BoxView& view);
bool is_tma_addressable(const Problem& problem, const BoxView& view);

/// A dim whose cells are `lanes` elements apart, as a dim of all those elements.
BoxDim with_lanes(const BoxDim& dim, int lanes);

}  // namespace epifuse
