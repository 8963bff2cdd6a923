// The nodes that do arithmetic on elements. Each works in float64 or int64, and rounds or wraps once.
#pragma once

#include <vector>

#include "cpu/array.h"
#include "ir/graph.h"

namespace epifuse::cpu {

Array pointwise(const Node& node, std::vector<Array> operands);
Array cast(const Node& node, Array operand);
Array reduce(const Node& node, const Array& operand);

}  // namespace epifuse::cpu
