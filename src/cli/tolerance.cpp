#include "cli/tolerance.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "cpu/interpreter.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

constexpr double kFunctionRelative = 1e-5;
constexpr double kFunctionAbsolute = 1e-6;
/// A few float32 roundings, which also covers a multiply and an add that become one instruction.
constexpr double kRounding = 0x1p-22;

/// The product's error over the sum of its terms' magnitudes. Tensor cores truncate as they add, so it grows with K.
double product_error(const Product& product, const Options& options) {
  const double growth = std::max(1.0, static_cast<double>(product.k()) / 1024);
  if (bytes_of(product.a_type()) == 1) return 0x1p-9 * (options.fast_accum || product.fast_accum ? growth : 1);
  return product.a_type() == DType::Float32 && options.tf32 ? 0x1p-9 : 0x1p-19 * growth;
}

/// Copies a graph, and follows each node with those that compute its slack.
class SlackGraph {
 public:
  /// A float32 node of its value's shape, or nothing for a value that is exact.
  using Slack = std::optional<NodeId>;

  SlackGraph(const Graph& graph, double product_error) : graph_{graph.source}, product_error_(product_error) {
    std::vector<NodeId> copies;
    std::vector<Slack> slacks;
    for (Node node : graph.nodes) {
      std::vector<Slack> operand_slacks;
      for (NodeId& operand : node.operands) {
        operand_slacks.push_back(slacks[operand]);
        operand = copies[operand];
      }
      copies.push_back(add(node));
      slacks.push_back(slack_of(node, copies.back(), operand_slacks));
    }
    for (const GraphOutput& output : graph.outputs) {
      graph_.outputs.push_back({copies[output.node], graph.nodes[output.node].dtype});
      graph_.outputs.push_back({or_zero(slacks[output.node], copies[output.node]), DType::Float32});
    }
  }

  /// Its outputs are each value and then its slack.
  [[nodiscard]] const Graph& graph() const { return graph_; }

 private:
  Slack slack_of(const Node& node, NodeId id, const std::vector<Slack>& operands) {
    switch (node.kind) {
      case NodeKind::MatMul:
        return product_slack(node, operands);
      case NodeKind::Gather:
        return same_view(node, {operands[0]});
      case NodeKind::Pointwise:
      case NodeKind::Cast:
      case NodeKind::Reduce: {
        Slack total = own_error(node, id);
        for (std::size_t which = 0; which < operands.size(); ++which) {
          if (const Slack& slack = operands[which]) {
            const NodeId effect = effect_of(node, id, which, *slack);
            total = total ? apply(Op::Add, {*total, effect}) : effect;
          }
        }
        return total;
      }
      default:
        return same_view(node, operands);
    }
  }

  /// A share of |A| @ |B|, and what the operands' own slacks add once they are rounded.
  Slack product_slack(const Node& node, const std::vector<Slack>& operands) {
    const auto multiply = [&](NodeId a, NodeId b) {
      std::vector<NodeId> both = node.operands;
      both[0] = a;
      both[1] = b;
      for (NodeId& scales : std::span(both).last(block_scales_of(node).size())) scales = apply(Op::Abs, {scales});
      return add({.kind = NodeKind::MatMul,
                  .shape = node.shape,
                  .operands = both,
                  .factor_types = {DType::Float32, DType::Float32}});
    };
    std::array<NodeId, 2> sizes{};
    std::array<Slack, 2> slacks;
    for (std::size_t side = 0; side < 2; ++side) {
      const NodeId operand = node.operands[side];
      const DType target = node.factor_types.at(side);
      const Node rounding{.kind = NodeKind::Cast,
                          .dtype = compute_type(target),
                          .shape = graph_.nodes[operand].shape,
                          .operands = {operand},
                          .target = target};
      sizes.at(side) = apply(Op::Abs, {to(DType::Float32, operand)});
      if (const Slack& slack = operands[side]) slacks.at(side) = effect_of(rounding, add(rounding), 0, *slack);
    }
    Slack total;
    const auto include = [&](NodeId more) { total = total ? apply(Op::Add, {*total, more}) : more; };
    if (is_floating(node.dtype)) include(share(multiply(sizes[0], sizes[1]), product_error_));
    if (const Slack& of_a = slacks[0]) include(multiply(*of_a, sizes[1]));
    if (const Slack& of_b = slacks[1]) include(multiply(sizes[0], *of_b));
    return total;
  }

  Slack same_view(Node view, const std::vector<Slack>& operands) {
    if (std::ranges::none_of(operands, &Slack::has_value)) return std::nullopt;
    view.dtype = DType::Float32;
    for (std::size_t i = 0; i < operands.size(); ++i) view.operands[i] = or_zero(operands[i], view.operands[i]);
    return add(std::move(view));
  }

  Slack own_error(Node node, NodeId id) {
    if (!is_floating(node.dtype) || node.kind == NodeKind::Cast) return std::nullopt;
    if (node.kind == NodeKind::Reduce) {
      if (node.reduction == Reduction::LogSumExp || node.reduction == Reduction::SumExp) return function_error(id);
      if (node.reduction != Reduction::Sum) return std::nullopt;
      node.operands = {apply(Op::Abs, node.operands)};
      return share(add(node), kFunctionRelative);
    }
    if (node.op == Op::Add || node.op == Op::Sub || node.op == Op::Mul) return share(id, kRounding);
    if (node.op == Op::Pow || node.op == Op::Remainder || info(node.op).rule == TypeRule::Floating) {
      return function_error(id);
    }
    return std::nullopt;
  }

  NodeId function_error(NodeId id) {
    return apply(Op::Maximum, {share(id, kFunctionRelative), constant(kFunctionAbsolute, id)});
  }

  /// The furthest that the node moves when one operand does: to either end of its slack, or to the point between them
  /// where a pole, a kink or an equality would be.
  NodeId effect_of(const Node& node, NodeId id, std::size_t which, NodeId slack) {
    const NodeId operand = to(DType::Float32, node.operands[which]);
    const NodeId low = apply(Op::Sub, {operand, slack});
    const NodeId high = apply(Op::Add, {operand, slack});
    const bool is_equality = node.kind == NodeKind::Pointwise && (node.op == Op::Equal || node.op == Op::NotEqual);
    const NodeId special = is_equality ? to(DType::Float32, node.operands[1 - which]) : constant(0, operand);
    const NodeId between = apply(Op::Minimum, {apply(Op::Maximum, {special, low}), high});

    NodeId furthest = constant(0, id);
    for (const NodeId probe : {low, high, between}) {
      Node moved = node;
      moved.operands[which] = to(graph_.nodes[node.operands[which]].dtype, probe);
      furthest = apply(Op::Maximum, {furthest, distance(add(std::move(moved)), id)});
    }
    if (is_floating(graph_.nodes[node.operands[which]].dtype) || node.kind == NodeKind::Reduce) return furthest;
    // A large integer moves on its way through float32, even with no slack.
    return apply(Op::Where, {apply(Op::Equal, {slack, constant(0, slack)}), slack, furthest});
  }

  /// 0 between equal infinities and between NaNs, and infinite between a NaN and a number.
  NodeId distance(NodeId x, NodeId y) {
    x = to(DType::Float32, x);
    y = to(DType::Float32, y);
    const NodeId gap = apply(Op::Abs, {apply(Op::Sub, {x, y})});
    const NodeId one_nan = apply(Op::Xor, {apply(Op::IsNan, {x}), apply(Op::IsNan, {y})});
    const NodeId odd =
        apply(Op::Where, {one_nan, constant(std::numeric_limits<double>::infinity(), x), constant(0, x)});
    return apply(Op::Where, {apply(Op::IsNan, {gap}), odd, gap});
  }

  /// `factor * |x|`, or 0 where x is not finite.
  NodeId share(NodeId x, double factor) {
    const NodeId scaled = apply(Op::Mul, {apply(Op::Abs, {x}), constant(factor, x)});
    return apply(Op::Where, {apply(Op::IsFinite, {x}), scaled, constant(0, x)});
  }

  NodeId or_zero(Slack slack, NodeId like) { return slack ? *slack : constant(0, like); }

  NodeId constant(double value, NodeId like) { return add({.shape = graph_.nodes[like].shape, .value = value}); }

  NodeId to(DType dtype, NodeId x) {
    const Node& from = graph_.nodes[x];
    if (from.dtype == dtype) return x;
    return add({.kind = NodeKind::Cast, .dtype = dtype, .shape = from.shape, .operands = {x}, .target = dtype});
  }

  NodeId apply(Op op, const std::vector<NodeId>& operands) {
    const Node& last = graph_.nodes[operands.back()];
    const DType dtype = result_type(op, last.dtype);
    return add({.kind = NodeKind::Pointwise, .dtype = dtype, .shape = last.shape, .operands = operands, .op = op});
  }

  NodeId add(Node node) { return graph_.add(std::move(node)); }

  Graph graph_;
  double product_error_;
};

}  // namespace

std::vector<Expected> expected_outputs(const Problem& problem, const Options& options) {
  const SlackGraph slack(problem.written, product_error(problem.product, options));

  std::vector<Expected> expected;
  std::vector<Tensor> outputs;
  for (const GraphOutput& output : problem.graph.outputs) {
    const Node& node = problem.graph.nodes[output.node];
    expected.push_back({cpu::allocate(node.dtype, node.shape), cpu::allocate(DType::Float32, node.shape)});
    outputs.insert(outputs.end(), {expected.back().value, expected.back().slack});
  }
  cpu::interpret(slack.graph(), problem.inputs, evaluate(problem.graph.numbers, problem.inputs), outputs);
  return expected;
}

}  // namespace epifuse::cli
