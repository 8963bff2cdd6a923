// The first step of `join_products`.
#pragma once

#include "ir/graph.h"

namespace epifuse {

/// Gives every MatMul the same batches and rows, and makes a sum of one whose operand is a `cat` along K. Throws a
/// ProgramError for products that differ in their types or in their number of rows.
Graph align_products(const Graph& graph);

}  // namespace epifuse
