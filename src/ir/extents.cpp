#include "ir/extents.h"

#include <algorithm>
#include <vector>

#include "ir/types.h"

namespace epifuse {
namespace {

/// For each dim of a node, its Extent bits, or 0 while they are unknown.
using Labels = std::vector<unsigned>;

void share(unsigned& one, unsigned& other) {
  if (one == 0) one = other;
  if (other == 0) other = one;
}

/// Labels each dim of `to` that a reshape makes of whole, labelled dims of `from`.
void merge_dims(const Shape& from, const Labels& from_labels, const Shape& to, Labels& to_labels) {
  const Shape from_units = contiguous_strides(from);
  const Shape to_units = contiguous_strides(to);
  for (std::size_t dim = 0; dim < to.size(); ++dim) {
    unsigned merged = 0;
    std::int64_t covered = 1;
    for (std::size_t part = 0; part < from.size(); ++part) {
      const bool is_within =
          from_units[part] >= to_units[dim] && from_units[part] * from[part] <= to_units[dim] * to[dim];
      if (!is_within || from[part] == 1 || from_labels[part] == 0) continue;
      merged |= from_labels[part];
      covered *= from[part];
    }
    if (to_labels[dim] == 0 && covered == to[dim]) to_labels[dim] = merged;
  }
}

/// Passes labels both ways between a node and one of its operands.
void exchange(const Node& node, Labels& labels, const Node& operand, Labels& operand_labels) {
  if (node.kind == NodeKind::Reshape) {
    merge_dims(operand.shape, operand_labels, node.shape, labels);
    merge_dims(node.shape, labels, operand.shape, operand_labels);
    return;
  }
  if (node.kind == NodeKind::MatMul || node.shape.size() != operand.shape.size()) return;
  for (int dim = 0; dim < std::ssize(node.shape); ++dim) {
    if (node.kind == NodeKind::Permute) {
      share(labels[dim], operand_labels[node.dims[dim]]);
    } else if (node.shape[dim] == operand.shape[dim] && std::ranges::count(node.dims, dim) == 0) {
      share(labels[dim], operand_labels[dim]);
    }
  }
}

void label_matrix(Labels& labels, Extent rows, Extent columns) {
  std::ranges::fill(labels, kExtentBatch);
  labels.end()[-2] = rows;
  labels.back() = columns;
}

}  // namespace

void label_sizes(Graph& graph, const std::map<std::pair<NodeId, int>, int>& sizes) {
  if (sizes.empty()) return;
  const std::vector<Node>& nodes = graph.nodes;
  std::vector<Labels> labels;
  labels.reserve(nodes.size());
  for (const Node& node : nodes) labels.emplace_back(node.shape.size());
  if (std::ranges::count(nodes, NodeKind::MatMul, &Node::kind) == 1) {
    const auto product = std::ranges::find(nodes, NodeKind::MatMul, &Node::kind);
    label_matrix(labels[product - nodes.begin()], kExtentM, kExtentN);
    label_matrix(labels[product->operands[0]], kExtentM, kExtentK);
    label_matrix(labels[product->operands[1]], kExtentK, kExtentN);
  }
  const auto visit = [&](std::size_t id) {
    for (const NodeId operand : nodes[id].operands) exchange(nodes[id], labels[id], nodes[operand], labels[operand]);
  };
  // Forwards from the product, back to the inputs that meet it, and forwards to their other views.
  for (std::size_t id = 0; id < nodes.size(); ++id) visit(id);
  for (std::size_t id = nodes.size(); id-- > 0;) visit(id);
  for (std::size_t id = 0; id < nodes.size(); ++id) visit(id);
  for (const auto& [where, step] : sizes) graph.numbers.steps[step].extents = labels[where.first][where.second];
}

}  // namespace epifuse
