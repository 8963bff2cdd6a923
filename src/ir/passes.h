// Passes over a Graph. None changes a bit of any output: no rounding moves, and NaN and the zeros' signs stay.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace epifuse {

/// Merges a view with one of its kind beneath it, and drops views and casts that change nothing.
void simplify_views(Graph& graph);
/// Computes what depends on constants alone, and drops `x * 1`, `x / 1` and a `where` on a constant.
void fold_constants(Graph& graph);
/// Makes equal nodes one.
void merge_common_subexpressions(Graph& graph);
/// Those three, which leave dead nodes behind. `roots` follow their values, as the outputs do.
void simplify(Graph& graph, const std::vector<NodeId*>& roots = {});

/// Makes a softmax's denominator over more than `longest` elements one reduction, so that it needs one pass over them
/// and not two. Unlike the other passes, it may change the last bits.
void merge_sums_of_exponentials(Graph& graph, std::int64_t longest);

/// How often each node is read on the way to an output. A dead node has 0.
std::vector<int> count_uses(const Graph& graph);
/// Drops what neither an output nor one of `roots` needs, unused inputs included, and renumbers the roots.
void remove_dead_nodes(Graph& graph, std::vector<NodeId*> roots = {});

}  // namespace epifuse
