#include "lower/cells.h"

#include "ir/types.h"

namespace epifuse {

std::vector<CellId> dependencies(const Cell& cell) {
  std::vector<CellId> cells = cell.operands;
  for (const AffineTerm& term : cell.address.terms) cells.push_back(term.variable);
  return cells;
}

DType accumulator_type(DType dtype) { return bytes_of(dtype) < 4 ? DType::Int32 : dtype; }

DType partial_type(const Node& reduce) {
  return reduce.reduction == Reduction::SumExp ? DType::Int64 : accumulator_type(reduce.dtype);
}

int narrowest_tap(const Segment& segment) {
  const std::int64_t window = segment.window_digit < 0 ? 1 : segment.digits[segment.window_digit].size;
  return static_cast<int>(round_up(window, kFragmentSide));
}

}  // namespace epifuse
