#include "plan/axes.h"

#include <algorithm>
#include <numeric>

#include "ir/types.h"

namespace epifuse {
namespace {

void count_digits(const std::vector<Digit>& digits, AxisLayout& axis) {
  for (const int digit : axis.outer) axis.outer_count *= digits[digit].size;
  for (const int digit : axis.inner) axis.inner_count *= digits[digit].size;
}

/// How many of `order`'s last digits `address` walks evenly.
std::size_t even_digits(const std::vector<Digit>& digits, const std::vector<int>& order, const Affine& address) {
  std::size_t count = 0;
  for (std::int64_t span = 1; count < order.size(); ++count) {
    const int digit = order[order.size() - 1 - count];
    if (address.step_of(digit) != address.step_of(order.back()) * span) break;
    span *= digits[digit].size;
  }
  return count;
}

const void* data_of(const Problem& problem, Buffer buffer) {
  switch (buffer.kind) {
    case Buffer::Kind::Input:
      return std::get<Tensor>(problem.inputs[buffer.index]).data;
    case Buffer::Kind::Output:
      return problem.outputs[buffer.index].data;
    default:
      return nullptr;
  }
}

}  // namespace

AxisLayout row_layout(const Gemm& lowered) {
  AxisLayout axis;
  for (int digit = 0; digit < lowered.row_digits; ++digit)
    (digit < lowered.first_tiled ? axis.outer : axis.inner).push_back(digit);
  count_digits(lowered.segments[0].digits, axis);
  return axis;
}

AxisLayout column_layout(const Segment& segment) {
  AxisLayout axis;
  for (int digit = 0; digit < std::ssize(segment.digits); ++digit) {
    if (segment.digits[digit].axis == Axis::Column && digit != segment.window_digit) axis.outer.push_back(digit);
  }
  if (segment.window_digit >= 0) {
    axis.inner = {segment.window_digit};
  } else {
    // Inner digits are those that B's columns follow evenly, unless they are too few to be worth the padding.
    std::size_t even = axis.outer.size();
    for (const Affine& tap : segment.taps) even = std::min(even, even_digits(segment.digits, axis.outer, tap));
    std::int64_t count = 1;
    for (std::size_t i = axis.outer.size() - even; i < axis.outer.size(); ++i)
      count *= segment.digits[axis.outer[i]].size;
    if (count < kFragmentSide) even = axis.outer.size();
    axis.inner.assign(axis.outer.end() - static_cast<std::ptrdiff_t>(even), axis.outer.end());
    axis.outer.resize(axis.outer.size() - even);
  }
  count_digits(segment.digits, axis);
  if (segment.window_digit >= 0 || !axis.outer.empty()) axis.pitch = round_up(axis.inner_count, kFragmentSide);
  return axis;
}

BoxDim coalesce(const std::vector<Digit>& digits, const AxisLayout& axis, const Affine& address) {
  const bool is_unpadded = axis.pitch == axis.inner_count;
  std::vector<int> order = is_unpadded ? axis.outer : std::vector<int>{};
  order.insert(order.end(), axis.inner.begin(), axis.inner.end());
  const std::size_t even = even_digits(digits, order, address);

  BoxDim dim{order.empty() ? 0 : address.step_of(order.back())};
  for (std::size_t i = 0; i < even; ++i) {
    const int digit = order[order.size() - 1 - i];
    dim.position = dim.position + Affine::of(digit, dim.count);
    dim.count *= digits[digit].size;
  }
  if (even < order.size()) {
    dim.box_divisor = is_unpadded ? dim.count : std::gcd(dim.count, axis.pitch);
  } else if (!is_unpadded && !axis.outer.empty()) {
    dim.box_divisor = axis.pitch;
  }
  return dim;
}

BoxView make_view(const std::vector<Digit>& digits, Buffer buffer, DType dtype, const Affine& address,
                  const BoxDim& inner, const BoxDim& middle) {
  BoxView view{buffer, dtype, address.offset, inner, middle};
  for (const AffineTerm& term : address.terms) {
    if (inner.position.uses(term.variable) || middle.position.uses(term.variable)) continue;
    view.outer.terms.push_back(term);
    view.outer_stride = std::gcd(view.outer_stride, term.step);
  }
  for (AffineTerm& term : view.outer.terms) {
    term.step /= view.outer_stride;
    view.outer_count += term.step * (digits[term.variable].size - 1);
  }
  return view;
}

int inner_alignment(const Problem& problem, const BoxView& view) {
  const std::int64_t bytes = bytes_of(view.dtype);
  const auto base =
      static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(data_of(problem, view.buffer)) % kAlignment);
  const std::int64_t strides = std::gcd(view.middle.stride, view.outer_stride) * bytes;
  return static_cast<int>(std::gcd(std::gcd(base + view.offset * bytes, strides), kAlignment));
}

bool is_tma_addressable(const Problem& problem, const BoxView& view) {
  constexpr std::int64_t kMostCoordinate = (std::int64_t{1} << 31) - 1;
  const std::int64_t most_stride = (std::int64_t{1} << 40) / bytes_of(view.dtype);
  return (view.inner.stride == 1 || view.inner.count == 1) && inner_alignment(problem, view) == kAlignment &&
         (view.middle.count == 1 || (view.middle.stride >= view.inner.count && view.middle.stride < most_stride)) &&
         std::ranges::all_of(view.outer.terms, [](const AffineTerm& term) { return term.step > 0; }) &&
         view.outer_stride < most_stride &&
         std::max({view.inner.count, view.middle.count, view.outer_count}) <= kMostCoordinate;
}

BoxDim with_lanes(const BoxDim& dim, int lanes) {
  return {dim.stride / lanes, dim.count * lanes, dim.position * lanes, dim.box_divisor * lanes};
}

}  // namespace epifuse
