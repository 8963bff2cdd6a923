// Tells which sizes that a program reads are the product's own, for code that is generated for any M, N and K.
#pragma once

#include <map>
#include <utility>

#include "ir/graph.h"

namespace epifuse {

/// Sets `extents` in the steps that `sizes` names by node and dim. It follows the dims of a lone MatMul through the
/// graph, which must be as traced, with its dead nodes.
void label_sizes(Graph& graph, const std::map<std::pair<NodeId, int>, int>& sizes);

}  // namespace epifuse
