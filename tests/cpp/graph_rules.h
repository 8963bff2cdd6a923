// The rules of ir/graph.h, on which every later stage relies.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "ir/convert.h"
#include "ir/graph.h"
#include "ir/product.h"
#include "ir/types.h"
#include "lang/limits.h"

namespace epifuse {

inline bool pointwise_is_sound(const Node& node, const std::vector<Node>& nodes) {
  const OpInfo& op = info(node.op);
  if (std::ssize(node.operands) != op.arity) return false;
  const DType common = nodes[node.operands.back()].dtype;
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    const Node& operand = nodes[node.operands[i]];
    if (operand.shape != node.shape) return false;
    if (operand.dtype != (op.rule == TypeRule::Select && i == 0 ? DType::Bool : common)) return false;
  }
  const bool has_meaning = is_floating(common) ? op.on_floats != nullptr : op.on_integers != nullptr;
  return has_meaning && node.dtype == result_type(node.op, common);
}

inline bool cat_is_sound(const Node& node, const std::vector<Node>& nodes) {
  const int dim = node.dims.at(0);
  std::int64_t total = 0;
  for (const NodeId id : node.operands) {
    Shape shape = nodes[id].shape;
    total += shape.at(dim);
    shape[dim] = node.shape.at(dim);
    if (shape != node.shape || nodes[id].dtype != node.dtype) return false;
  }
  return total == node.shape.at(dim);
}

/// For a Reduce or a view.
inline bool shape_follows(const Node& node, const Node& operand) {
  Shape shape = operand.shape;
  if (node.kind == NodeKind::Reshape) return element_count(shape) == element_count(node.shape);
  if (shape.size() != node.shape.size()) return false;
  if (node.kind == NodeKind::Expand) {
    return std::ranges::equal(shape, node.shape,
                              [](std::int64_t from, std::int64_t to) { return from == 1 || from == to; });
  }
  if (node.kind == NodeKind::Permute) {
    for (std::size_t dim = 0; dim < shape.size(); ++dim) shape[dim] = operand.shape.at(node.dims.at(dim));
  } else if (node.kind == NodeKind::Reduce) {
    if (node.dims.empty() || !std::ranges::is_sorted(node.dims)) return false;
    for (const int dim : node.dims) shape.at(dim) = 1;
  } else {
    const int dim = node.dims.at(0);
    const std::int64_t count = node.shape.at(dim);
    if (node.start < 0 || node.step < 1 || (count > 0 && node.start + (count - 1) * node.step >= shape[dim]))
      return false;
    shape[dim] = count;
  }
  return shape == node.shape;
}

inline bool product_is_sound(const Node& node, const std::vector<Node>& nodes) {
  Shape a = nodes[node.operands.at(0)].shape;
  Shape b = nodes[node.operands.at(1)].shape;
  if (ragged_axis(node) != Ragged::None) {
    const Shape& ends = nodes[node.operands[2]].shape;
    return a.size() == 2 && ends.size() == 1 && a[1] == b.rbegin()[1] &&
           (b.size() == 2 ? node.shape == Shape{ends[0], a[0], b[1]}
                          : b[0] == ends[0] && node.shape == Shape{a[0], b[2]});
  }
  if (a.size() < 2 || a.size() != b.size() || a.back() != b.rbegin()[1]) return false;
  a.back() = b.back();
  b.rbegin()[1] = a.rbegin()[1];
  return a == node.shape && b == node.shape;
}

inline bool gather_is_sound(const Node& node, const std::vector<Node>& nodes) {
  const Node& from = nodes[node.operands.at(0)];
  const Node& indices = nodes[node.operands.at(1)];
  Shape shape = from.shape;
  shape.at(node.dims.at(0)) = indices.shape.at(0);
  return node.dtype == from.dtype && node.shape == shape && indices.dtype == DType::Int64 && indices.shape.size() == 1;
}

inline bool node_is_sound(const Node& node, const Graph& graph) {
  switch (node.kind) {
    case NodeKind::MatMul:
      return product_is_sound(node, graph.nodes);
    case NodeKind::Gather:
      return gather_is_sound(node, graph.nodes);
    case NodeKind::Block:
    case NodeKind::Input:
      return node.operands.empty();
    case NodeKind::Constant:
      return node.value.index() == cast(node.value, node.dtype).index();
    case NodeKind::Number:
      return node.index < std::ssize(graph.numbers.steps);
    case NodeKind::Arange:
      return node.dtype == DType::Int64 && node.shape.size() == 1;
    case NodeKind::Pointwise:
      return pointwise_is_sound(node, graph.nodes);
    case NodeKind::Cast:
      return node.dtype == compute_type(node.target) && node.shape == graph.nodes[node.operands.at(0)].shape;
    case NodeKind::Unpacked:
      return node.operands.size() >= 3 && node.shape == graph.nodes[node.operands[0]].shape;
    case NodeKind::Cat:
      return cat_is_sound(node, graph.nodes);
    default:
      const Node& operand = graph.nodes[node.operands.at(0)];
      return node.dtype == operand.dtype && shape_follows(node, operand);
  }
}

/// Empty if the graph keeps them all.
inline std::string broken_rule(const Graph& graph) {
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    const bool ordered =
        std::ranges::all_of(node.operands, [id](NodeId operand) { return operand >= 0 && operand < id; });
    const bool shaped =
        node.shape.size() <= kMaxRank && std::ranges::all_of(node.shape, [](std::int64_t size) { return size >= 0; });
    if (!ordered || !shaped || node.dtype != compute_type(node.dtype) || !node_is_sound(node, graph)) {
      return "node " + std::to_string(id) + " is unsound";
    }
  }
  return graph.outputs.empty() || graph.outputs.size() > kMaxOutputs ? "the number of outputs is wrong" : "";
}

}  // namespace epifuse
