// Follows the product forwards through the graph, to find which thread holds each element of each value.
#pragma once

#include <cstdint>
#include <exception>
#include <set>
#include <vector>

#include "ir/graph.h"
#include "lower/frames.h"

namespace epifuse {

/// Where a value is computed.
enum class Site : std::uint8_t {
  Free,  ///< does not depend on the product, so it is computed wherever it is needed
  Tile,  ///< computed from the accumulators
  Late,  ///< computed after the GEMM, from what the tiles stored
};

/// The elements `index` of a value are held by the threads of `frame`.
struct Patch {
  int frame = 0;
  Affine index;
};

/// Results of a reduction that finishes within a tile.
struct Window {
  int frame = 0;
  Affine result;
  /// The elements of the operand that one thread contributes.
  std::vector<Affine> members;
  /// The column digit that is reduced as well, or -1.
  int digit = -1;
};

struct Placement {
  Site site = Site::Free;
  /// For Tile values: each element once.
  std::vector<Patch> patches;
  /// If there are no patches, the node to blame. The value can still be read by a node that has its own.
  NodeId obstacle = -1;
  /// The patches come from a broadcast, so another operand's are preferred.
  bool is_spread = false;
  std::vector<Window> windows;
};

/// This node cannot be in the tiles after all.
struct Evict : std::exception {
  explicit Evict(NodeId node) : node(node) {}

  NodeId node;
};

/// One for each node. `evicted` nodes are Late. Throws Restart or Evict.
std::vector<Placement> place_nodes(const Problem& problem, const std::set<NodeId>& evicted, Frames& frames);

/// The patches of a Tile value. Throws Evict if it has none.
const std::vector<Patch>& patches_of(const Placement& placement);

}  // namespace epifuse
