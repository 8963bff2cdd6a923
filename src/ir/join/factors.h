// The last step of `join_products`: where in memory each operand is.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"
#include "ir/product.h"

namespace epifuse {

/// The operands on one side of the products, all As or all Bs, in order. A view of an input is read in place, and any
/// other value is added to `computed`. `k_from_end` is 1 for As and 2 for Bs.
std::vector<Factor> find_factors(const Graph& graph, std::span<const Input> inputs, const std::vector<NodeId>& operands,
                                 DType dtype, int k_from_end, std::vector<ComputedFactor>& computed);

}  // namespace epifuse
