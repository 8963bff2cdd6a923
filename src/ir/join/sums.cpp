#include "ir/join/sums.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "ir/convert.h"
#include "ir/passes.h"
#include "ir/product.h"
#include "lang/arithmetic.h"

namespace epifuse {
namespace {

bool is_op(const Node& node, Op op) { return node.kind == NodeKind::Pointwise && node.op == op; }

class SumFinder {
 public:
  explicit SumFinder(const Graph& graph)
      : from_(graph),
        uses_(count_uses(graph)),
        facts_(graph.nodes.size()),
        sums_(graph.nodes.size()),
        copies_(graph.nodes.size()),
        result_{{graph.source, {}, graph.outputs, graph.numbers}} {}

  BlockSums run() && {
    const auto count = static_cast<NodeId>(from_.nodes.size());
    for (NodeId id = 0; id < count; ++id) learn(id);
    for (NodeId id = count; id-- > 0;) {
      if (!facts_[id].is_inside && !facts_[id].ends_sum) continue;
      for (const NodeId operand : from_.nodes[id].operands) facts_[operand].is_inside = carries_products(operand);
    }
    for (NodeId id = 0; id < count; ++id) {
      if (facts_[id].is_inside) {
        sums_[id] = sum_at(id);
      } else {
        copies_[id] = facts_[id].ends_sum ? add_block(id) : result_.graph.add(with_copied_operands(id));
      }
    }
    for (GraphOutput& output : result_.graph.outputs) output.node = copies_[output.node];
    return std::move(result_);
  }

 private:
  struct Facts {
    bool depends_on_product = false;
    /// The As of the products that it is linear in, by ways that nothing else reads.
    std::set<NodeId> lefts;
    /// A product, or an addition of products. Those with a single A are better side by side.
    bool ends_sum = false;
    /// Whether one of those ways passes an addition.
    bool has_addition = false;
    /// Part of a larger sum.
    bool is_inside = false;
  };

  /// The products plus `rest`. A scale has the block's shape, and `rest` the node's.
  struct Sum {
    Shape block;
    std::vector<ScaledProduct> products;
    std::optional<NodeId> rest;
  };

  [[nodiscard]] bool carries_products(NodeId id) const { return uses_[id] == 1 && !facts_[id].lefts.empty(); }

  [[nodiscard]] bool is_linear_in(const Node& node, std::size_t operand) const {
    if (node.kind == NodeKind::Reshape || is_op(node, Op::Add) || is_op(node, Op::Sub) || is_op(node, Op::Neg))
      return true;
    const bool scales = is_op(node, Op::Mul) || (is_op(node, Op::Div) && operand == 0);
    if (!scales || facts_[node.operands[1 - operand]].depends_on_product) return false;
    // An infinite scale on each addend would give NaN where the scaled sum is infinite.
    const Node& scale = from_.nodes[node.operands[1 - operand]];
    return !facts_[node.operands[operand]].has_addition ||
           (scale.kind == NodeKind::Constant && std::isnormal(static_cast<float>(as_double(scale.value))));
  }

  void learn(NodeId id) {
    const Node& node = from_.nodes[id];
    if (node.kind == NodeKind::MatMul) {
      facts_[id] = {true, {node.operands[0]}, true};
      return;
    }
    Facts& facts = facts_[id];
    int sides = 0;
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      const Facts& operand = facts_[node.operands[i]];
      facts.depends_on_product = facts.depends_on_product || operand.depends_on_product;
      if (!carries_products(node.operands[i]) || !is_linear_in(node, i)) continue;
      facts.lefts.insert(operand.lefts.begin(), operand.lefts.end());
      facts.has_addition = facts.has_addition || operand.has_addition || is_op(node, Op::Add) || is_op(node, Op::Sub);
      ++sides;
    }
    facts.ends_sum = sides == 2 && facts.lefts.size() > 1;
  }

  [[nodiscard]] Node with_copied_operands(NodeId id) const {
    Node node = from_.nodes[id];
    for (NodeId& operand : node.operands) operand = copies_[operand];
    return node;
  }

  /// A node that stands for part of the work of `origin`.
  NodeId add(const Node& origin, Node node) {
    node.dtype = origin.dtype;
    node.location = origin.location;
    return result_.graph.add(std::move(node));
  }

  NodeId apply(const Node& origin, Op op, const std::vector<NodeId>& operands) {
    const Shape shape = result_.graph.nodes[operands[0]].shape;
    return add(origin, {.kind = NodeKind::Pointwise, .shape = shape, .operands = operands, .op = op});
  }

  NodeId reshape(const Node& origin, NodeId id, const Shape& shape) {
    if (result_.graph.nodes[id].shape == shape) return id;
    return add(origin, {.kind = NodeKind::Reshape, .shape = shape, .operands = {id}});
  }

  /// `op` on the sum, with `other` as its second operand if it takes two.
  Sum scaled(const Node& origin, Sum sum, Op op, std::optional<NodeId> other = std::nullopt) {
    const auto with_other = [&](NodeId id) {
      const Shape shape = result_.graph.nodes[id].shape;
      return apply(origin, op, other ? std::vector{id, reshape(origin, *other, shape)} : std::vector{id});
    };
    const NodeId one = add(origin, {.shape = sum.block, .value = cast(true, origin.dtype)});
    for (ScaledProduct& product : sum.products) product.scale = with_other(product.scale.value_or(one));
    if (sum.rest) sum.rest = with_other(*sum.rest);
    return sum;
  }

  Sum take(NodeId id) { return facts_[id].is_inside ? std::move(sums_[id]) : Sum{.rest = copies_[id]}; }

  Sum sum_at(NodeId id) {
    const Node& node = from_.nodes[id];
    const std::vector<NodeId>& operands = node.operands;
    if (node.kind == NodeKind::MatMul) {
      result_.model = with_copied_operands(id);
      const std::span<const NodeId> scales = block_scales_of(result_.model);
      return {node.shape, {{copies_[operands[0]], copies_[operands[1]], {}, {scales.begin(), scales.end()}}}};
    }
    if (is_op(node, Op::Neg)) return scaled(node, take(operands[0]), Op::Neg);
    if (is_op(node, Op::Mul) || is_op(node, Op::Div)) {
      const int inside = facts_[operands[0]].is_inside ? 0 : 1;
      return scaled(node, take(operands[inside]), node.op, copies_[operands[1 - inside]]);
    }
    Sum sum = take(operands[0]);
    if (node.kind == NodeKind::Reshape) {
      if (sum.rest) sum.rest = reshape(node, *sum.rest, node.shape);
      return sum;
    }
    const Sum other = is_op(node, Op::Sub) ? scaled(node, take(operands[1]), Op::Neg) : take(operands[1]);
    if (sum.products.empty()) sum.block = other.block;
    sum.products.insert(sum.products.end(), other.products.begin(), other.products.end());
    if (other.rest) sum.rest = sum.rest ? apply(node, Op::Add, {*sum.rest, *other.rest}) : other.rest;
    return sum;
  }

  NodeId add_block(NodeId id) {
    const Node& node = from_.nodes[id];
    Sum sum = sum_at(id);
    const auto index = static_cast<int>(result_.blocks.size());
    result_.blocks.push_back(std::move(sum.products));
    NodeId value = reshape(node, add(node, {.kind = NodeKind::Block, .shape = sum.block, .index = index}), node.shape);
    if (sum.rest) value = apply(node, Op::Add, {value, *sum.rest});
    result_.graph.nodes[value].name = node.name;
    return value;
  }

  const Graph& from_;
  std::vector<int> uses_;
  // These three are by the nodes of `from_`.
  std::vector<Facts> facts_;
  std::vector<Sum> sums_;
  std::vector<NodeId> copies_;
  BlockSums result_;
};

}  // namespace

BlockSums find_sums(const Graph& graph) { return SumFinder(graph).run(); }

}  // namespace epifuse
