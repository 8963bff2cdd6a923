#include "emit/cutlass/placement.h"

#include "ir/types.h"

namespace epifuse::evt {
namespace {

void append(std::vector<Digit>& digits, Digit digit) {
  if (digit.size == 1) return;
  if (!digits.empty() && digit.stride == digits.back().stride * digits.back().size) {
    digits.back().size *= digit.size;
  } else {
    digits.push_back(digit);
  }
}

}  // namespace

std::optional<PerAxis> Placement::strides() const {
  PerAxis result{};
  for (std::size_t axis = 0; axis < digits.size(); ++axis) {
    if (digits[axis].size() > 1) return std::nullopt;
    if (!digits[axis].empty()) result[axis] = digits[axis][0].stride;
  }
  return result;
}

Placement place_product(const PerAxis& sizes) {
  Placement placement;
  append(placement.digits[kM], {sizes[kM], sizes[kN]});
  append(placement.digits[kN], {sizes[kN], 1});
  append(placement.digits[kBatch], {sizes[kBatch], sizes[kM] * sizes[kN]});
  return placement;
}

std::optional<Placement> restride(const Placement& from, const Shape& shape, const Shape& strides) {
  const Shape units = contiguous_strides(shape);
  Placement to;
  // The largest coordinate along each dim. One past the dim's end would carry into the next, which strides cannot do.
  Shape reach(shape.size());
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    reach[dim] = from.offset / units[dim] % shape[dim];
    to.offset += reach[dim] * strides[dim];
  }
  for (std::size_t axis = 0; axis < from.digits.size(); ++axis) {
    for (Digit rest : from.digits[axis]) {
      while (rest.size > 1 && rest.stride != 0) {
        std::size_t dim = 0;
        while (units[dim] > rest.stride) ++dim;
        const std::int64_t step = rest.stride / units[dim];
        const std::int64_t size = step * (rest.size - 1) < shape[dim] ? rest.size : shape[dim] / step;
        reach[dim] += step * (size - 1);
        if (rest.stride % units[dim] != 0 || size < 2 || rest.size % size != 0 || reach[dim] >= shape[dim]) return {};
        append(to.digits[axis], {size, step * strides[dim]});
        rest = {rest.size / size, rest.stride * size};
      }
      append(to.digits[axis], rest);
    }
  }
  return to;
}

}  // namespace epifuse::evt
