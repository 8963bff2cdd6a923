#include "lower/feedback.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/types.h"

namespace epifuse {
namespace {

struct Ancestry {
  /// Depends on the product by a path with no reduction.
  bool elementwise = false;
  /// A wide reduction that it depends on, and one whose result has been broadcast since; or -1.
  NodeId reduced = -1;
  NodeId spread = -1;
};

std::int64_t addends_of(const Graph& graph, const Node& reduce) {
  return element_count(graph.nodes[reduce.operands[0]].shape) / element_count(reduce.shape);
}

/// The language promises feedback from a short last dim, even where that takes a pass through memory.
bool is_promised(const Graph& graph, const Node& reduce) {
  const std::int64_t addends = addends_of(graph, reduce);
  const Shape& shape = graph.nodes[reduce.operands[0]].shape;
  return addends == 1 || (addends <= kWidestTile && addends == shape.back() && reduce.shape.back() == 1);
}

[[noreturn]] void refuse(const Graph& graph, const Node& join, const Node& reduce) {
  graph.source->fail(
      join.location,
      fmt::format(
          "this cannot run as one GEMM pass: it feeds the reduction on line {}, over {} elements, back into "
          "the product's elements, and only a reduction over a last dim of {} at most is complete within a tile",
          reduce.location.line, addends_of(graph, reduce), kWidestTile),
      "return the elements and the reduction as two outputs, and combine them afterwards");
}

}  // namespace

void refuse_wide_feedback(const Graph& graph, const std::vector<Placement>& placements) {
  std::vector<Ancestry> ancestry(graph.nodes.size());
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    Ancestry& own = ancestry[id];
    if (placements[id].site == Site::Free) continue;
    own.elementwise = node.kind == NodeKind::Block;
    for (const NodeId operand : node.operands) {
      own.elementwise = own.elementwise || ancestry[operand].elementwise;
      own.reduced = std::max(own.reduced, ancestry[operand].reduced);
      own.spread = std::max(own.spread, ancestry[operand].spread);
    }
    if (node.kind == NodeKind::Expand) own.spread = own.reduced;
    if (node.kind == NodeKind::Reduce) {
      const bool is_wide = placements[id].site == Site::Late && !is_promised(graph, node);
      own = {.reduced = is_wide ? id : own.reduced};
    }
    if (node.kind == NodeKind::Pointwise && own.elementwise && own.spread >= 0) {
      refuse(graph, node, graph.nodes[own.spread]);
    }
  }
}

}  // namespace epifuse
