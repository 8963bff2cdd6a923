// Passes over a Graph. None changes a bit of any output: no rounding moves, and NaN and the zeros' signs stay.
#pragma once

#include "ir/graph.h"

namespace epifuse {

/// Merges a view with one of its kind beneath it, and drops views and casts that change nothing.
void simplify_views(Graph& graph);
/// Computes what depends on constants alone, and drops `x * 1`, `x / 1` and a `where` on a constant.
void fold_constants(Graph& graph);
/// Makes equal nodes one.
void merge_common_subexpressions(Graph& graph);
/// Drops what no output needs, unused inputs and an unused Accum included.
void remove_dead_nodes(Graph& graph);

/// All of them, in order.
void run_passes(Graph& graph);

}  // namespace epifuse
