// The second step of `join_products`.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace epifuse {

/// `scale * (a @ b)`.
struct ScaledProduct {
  NodeId a = 0;
  NodeId b = 0;
  std::optional<NodeId> scale;
  /// A's and B's, or none.
  std::vector<NodeId> block_scales;
};

struct BlockSums {
  Graph graph;
  /// What each Block is the sum of.
  std::vector<std::vector<ScaledProduct>> blocks;
  /// One of the products, with operands in `graph`. All have its types, and its groups if it has any.
  Node model;
};

/// Puts a Block in the place of each sum of products that nothing else reads, and of each other MatMul. The products
/// have the same rows.
BlockSums find_sums(const Graph& graph);

}  // namespace epifuse
