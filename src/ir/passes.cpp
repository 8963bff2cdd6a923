#include "ir/passes.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "ir/convert.h"
#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse {
namespace {

// Visits the nodes in order, with their operands brought up to date. `visit` may edit the node, or give an earlier one
// to take its place, which leaves it dead.
template <class Visit>
void rewrite(Graph& graph, Visit visit) {
  std::vector<NodeId> current(graph.nodes.size());
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    Node& node = graph.nodes[id];
    for (NodeId& operand : node.operands) operand = current[operand];
    current[id] = visit(node, id);
    if (std::string& name = graph.nodes[current[id]].name; name.empty() && current[id] != id) name = node.name;
  }
  for (GraphOutput& output : graph.outputs) output.node = current[output.node];
}

void merge_views(Node& outer, const Node& inner) {
  if (outer.kind != inner.kind || !is_view(outer.kind)) return;
  if (outer.kind == NodeKind::Slice) {
    // Where one element or none is left, the step means nothing and a product of steps could overflow.
    if (outer.dims != inner.dims || outer.shape[outer.dims[0]] <= 1) return;
    outer.start = inner.start + outer.start * inner.step;
    outer.step *= inner.step;
  } else if (outer.kind == NodeKind::Permute) {
    for (int& dim : outer.dims) dim = inner.dims[dim];
  }
  outer.operands = inner.operands;
}

bool changes_nothing(const Node& node, const Node& operand) {
  if (node.kind == NodeKind::Permute) return std::ranges::is_sorted(node.dims);
  if (node.kind == NodeKind::Cast)
    return node.target == (operand.kind == NodeKind::Cast ? operand.target : operand.dtype);
  return (is_view(node.kind) || node.kind == NodeKind::Cat) && node.operands.size() == 1 && node.shape == operand.shape;
}

Number fold_pointwise(const Node& node, const std::vector<Node>& nodes) {
  const DType dtype = nodes[node.operands.back()].dtype;
  std::array<double, 3> floats{};
  std::array<std::int64_t, 3> integers{};
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    const Number& value = nodes[node.operands[i]].value;
    floats.at(i) = as_double(value);
    if (!is_floating(dtype)) integers.at(i) = as_integer(value);
  }
  return cast(is_floating(dtype) ? Number(info(node.op).on_floats(floats.data()))
                                 : Number(on_integers(node.op, dtype)(integers.data())),
              node.dtype);
}

// Turns the node into a Constant or a Number if its operands allow it.
void fold(Node& node, const std::vector<Node>& nodes) {
  if (node.operands.empty()) return;
  const Node& first = nodes[node.operands.front()];
  const bool constant =
      std::ranges::all_of(node.operands, [&](NodeId id) { return nodes[id].kind == NodeKind::Constant; });
  Node folded{.dtype = node.dtype, .shape = node.shape, .name = node.name, .location = node.location};
  if (is_view(node.kind) && (constant || first.kind == NodeKind::Number)) {
    folded.kind = first.kind;
    folded.value = first.value;
    folded.index = first.index;
  } else if (constant && node.kind == NodeKind::Cast) {
    folded.value = cast(first.value, node.target);
  } else if (constant && node.kind == NodeKind::Pointwise) {
    folded.value = fold_pointwise(node, nodes);
  } else {
    return;
  }
  node = std::move(folded);
}

// The operand that a node merely passes on. `x + 0` is not among them, since it changes -0.
std::optional<NodeId> passed_on(const Node& node, const std::vector<Node>& nodes) {
  if (node.kind != NodeKind::Pointwise) return std::nullopt;
  const auto holds = [&](std::size_t operand, double value) {
    const Node& given = nodes[node.operands[operand]];
    return given.kind == NodeKind::Constant && as_double(given.value) == value;
  };
  if ((node.op == Op::Mul || node.op == Op::Div) && holds(1, 1)) return node.operands[0];
  if ((node.op == Op::Mul || node.op == Op::Where) && holds(0, 1)) return node.operands[1];
  if (node.op == Op::Where && holds(0, 0)) return node.operands[2];
  return std::nullopt;
}

}  // namespace

void simplify_views(Graph& graph) {
  rewrite(graph, [&](Node& node, NodeId id) {
    if (node.operands.empty()) return id;
    merge_views(node, graph.nodes[node.operands.front()]);
    return changes_nothing(node, graph.nodes[node.operands.front()]) ? node.operands.front() : id;
  });
}

void fold_constants(Graph& graph) {
  rewrite(graph, [&](Node& node, NodeId id) {
    fold(node, graph.nodes);
    return passed_on(node, graph.nodes).value_or(id);
  });
}

void merge_common_subexpressions(Graph& graph) {
  const auto key = [&](NodeId id) {
    const Node& n = graph.nodes[id];
    return std::pair(bits_of(n.value), std::tie(n.kind, n.operands, n.op, n.dtype, n.shape, n.reduction, n.target,
                                                n.index, n.dims, n.start, n.step, n.factor_types, n.fast_accum));
  };
  const auto before = [&](NodeId a, NodeId b) { return key(a) < key(b); };
  std::set<NodeId, decltype(before)> seen(before);
  rewrite(graph, [&](Node& /*node*/, NodeId id) { return *seen.insert(id).first; });
}

void merge_sums_of_exponentials(Graph& graph, std::int64_t longest) {
  const auto operand = [&](const Node& node, std::size_t which) -> const Node& {
    return graph.nodes[node.operands[which]];
  };
  const auto applies = [](const Node& node, Op op) { return node.kind == NodeKind::Pointwise && node.op == op; };
  const auto reduces = [](const Node& node, Reduction by) {
    return node.kind == NodeKind::Reduce && node.reduction == by;
  };
  for (Node& sum : graph.nodes) {
    if (!reduces(sum, Reduction::Sum) || !applies(operand(sum, 0), Op::Exp)) continue;
    const Node& shifted = operand(operand(sum, 0), 0);
    if (!applies(shifted, Op::Sub) || operand(shifted, 1).kind != NodeKind::Expand) continue;
    const Node& maximum = operand(operand(shifted, 1), 0);
    const bool is_own_maximum =
        reduces(maximum, Reduction::Max) && maximum.dims == sum.dims && maximum.operands[0] == shifted.operands[0];
    if (is_own_maximum && element_count(shifted.shape) > longest * element_count(sum.shape)) {
      sum.reduction = Reduction::SumExp;
      sum.operands = maximum.operands;
    }
  }
}

std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.nodes.size());
  for (const GraphOutput& output : graph.outputs) ++uses[output.node];
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    if (uses[id] == 0) continue;
    for (const NodeId operand : graph.nodes[id].operands) ++uses[operand];
  }
  return uses;
}

void remove_dead_nodes(Graph& graph, std::vector<NodeId*> roots) {
  for (GraphOutput& output : graph.outputs) roots.push_back(&output.node);
  std::vector<bool> live(graph.nodes.size());
  for (const NodeId* root : roots) live[*root] = true;
  for (std::size_t id = live.size(); id-- > 0;) {
    if (!live[id]) continue;
    for (const NodeId operand : graph.nodes[id].operands) live[operand] = true;
  }
  std::vector<NodeId> renumbered(live.size());
  std::vector<Node> kept;
  for (std::size_t id = 0; id < live.size(); ++id) {
    if (!live[id]) continue;
    renumbered[id] = static_cast<NodeId>(kept.size());
    kept.push_back(std::move(graph.nodes[id]));
    for (NodeId& operand : kept.back().operands) operand = renumbered[operand];
  }
  for (NodeId* root : roots) *root = renumbered[*root];
  graph.nodes = std::move(kept);
}

void simplify(Graph& graph, const std::vector<NodeId*>& roots) {
  const std::size_t outputs = graph.outputs.size();
  for (const NodeId* root : roots) graph.outputs.push_back({*root});
  for (const auto pass : {fold_constants, simplify_views, merge_common_subexpressions}) pass(graph);
  for (std::size_t i = 0; i < roots.size(); ++i) *roots[i] = graph.outputs[outputs + i].node;
  graph.outputs.resize(outputs);
}

}  // namespace epifuse
