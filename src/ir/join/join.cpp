#include "ir/join/join.h"

#include <fmt/format.h>

#include <algorithm>

#include "epifuse/error.h"
#include "ir/join/align.h"
#include "ir/join/factors.h"
#include "ir/join/sums.h"
#include "ir/passes.h"
#include "lang/limits.h"

namespace epifuse {
namespace {

bool is_product(const Node& node) { return node.kind == NodeKind::MatMul; }

/// A Stretch whose factors are still nodes.
struct StretchNodes {
  NodeId a;
  std::vector<std::optional<NodeId>> b;
  std::vector<Scaling> scalings;
  /// Its BlockScales, if it has any.
  std::optional<NodeId> a_scales;
  std::vector<std::optional<NodeId>> b_scales;
};

/// Products of different blocks share a stretch if they share their A.
std::vector<StretchNodes> share_stretches(const std::vector<std::vector<ScaledProduct>>& blocks) {
  std::vector<StretchNodes> stretches;
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    for (const ScaledProduct& product : blocks[block]) {
      const auto a_scales = product.block_scales.empty() ? std::nullopt : std::optional(product.block_scales[0]);
      auto stretch = std::ranges::find_if(
          stretches, [&](const StretchNodes& s) { return s.a == product.a && s.a_scales == a_scales && !s.b[block]; });
      if (stretch == stretches.end()) {
        const std::vector<std::optional<NodeId>> none(blocks.size());
        stretch = stretches.insert(
            stretch, {product.a, none, std::vector<Scaling>(blocks.size(), {.is_kept = false}), a_scales, none});
      }
      if (a_scales) stretch->b_scales[block] = product.block_scales[1];
      stretch->b[block] = product.b;
      stretch->scalings[block] = {.scale = product.scale};
    }
  }
  return stretches;
}

/// Brings together the stretches that are scaled alike. Unscaled ones go last, where they can add to what came before.
std::vector<Subtotal> order_by_scalings(std::vector<StretchNodes>& stretches) {
  std::ranges::stable_sort(stretches, {}, [](const StretchNodes& s) { return !Subtotal{0, s.scalings}.is_scaled(); });
  std::vector<Subtotal> subtotals;
  for (auto first = stretches.begin(); first != stretches.end();) {
    const std::vector<Scaling> scalings = first->scalings;
    first =
        std::stable_partition(first, stretches.end(), [&](const StretchNodes& s) { return s.scalings == scalings; });
    subtotals.push_back({static_cast<int>(first - stretches.begin()), scalings});
  }
  return subtotals;
}

void broadcast_over(std::int64_t batches, Factor& factor) {
  factor.shape.insert(factor.shape.begin(), batches);
  factor.strides.insert(factor.strides.begin(), 0);
}

std::optional<BlockScales> find_block_scales(const Graph& graph, std::span<const Input> inputs,
                                             const StretchNodes& stretch, std::vector<ComputedFactor>& computed) {
  if (!stretch.a_scales) return std::nullopt;
  BlockScales scales{find_vector(graph, inputs, *stretch.a_scales, computed)};
  for (const std::optional<NodeId>& b : stretch.b_scales)
    scales.b.push_back(b ? std::optional(find_vector(graph, inputs, *b, computed)) : std::nullopt);
  return scales;
}

void add_stretches(const Graph& graph, std::span<const Input> inputs, const std::vector<StretchNodes>& stretches,
                   std::array<DType, 2> types, Product& product) {
  std::vector<NodeId> a_nodes;
  std::vector<NodeId> b_nodes;
  for (const StretchNodes& stretch : stretches) {
    a_nodes.push_back(stretch.a);
    for (const std::optional<NodeId>& b : stretch.b) {
      if (b) b_nodes.push_back(*b);
    }
  }
  const bool is_k_ragged = product.ragged == Ragged::K;
  std::vector<Factor> as = find_factors(graph, inputs, a_nodes, types[0], 1, is_k_ragged, product.computed);
  std::vector<Factor> bs = find_factors(graph, inputs, b_nodes, types[1], 2, is_k_ragged, product.computed);
  for (std::size_t i = 0; i < bs.size(); ++i) {
    if (bs[i].buffer.kind == Buffer::Kind::Workspace) bs[i].node = b_nodes[i];
  }
  if (is_k_ragged) {
    for (Factor& a : as) broadcast_over(product.rows[0], a);
    for (Factor& b : bs) broadcast_over(product.rows[0], b);
  }
  auto next_b = bs.begin();
  for (std::size_t i = 0; i < stretches.size(); ++i) {
    Stretch& stretch = product.stretches.emplace_back(Stretch{as[i]});
    for (const std::optional<NodeId>& b : stretches[i].b)
      stretch.b.push_back(b ? std::optional(*next_b++) : std::nullopt);
    stretch.scales = find_block_scales(graph, inputs, stretches[i], product.computed);
  }
}

/// Notes one operand of the only stretch that a main loop could gather, if no other factor needs its copy.
void find_gather(const Graph& graph, std::span<const Input> inputs, const StretchNodes& nodes, Product& product) {
  const auto try_side = [&](NodeId rows, const Factor& copy, bool is_b) {
    if (product.gathered || std::ranges::count(product.factors(), copy.buffer, &Factor::buffer) > 1) return;
    product.gathered = find_gathered_rows(graph, inputs, rows, copy.dtype, product.computed);
    if (product.gathered) product.gathered->is_b = is_b;
  };
  const Stretch& stretch = product.stretches[0];
  if (product.ragged == Ragged::Rows) {
    try_side(nodes.a, stretch.a, false);
    return;
  }
  if (const Node& a = graph.nodes[nodes.a]; a.kind == NodeKind::Permute && a.dims == std::vector{1, 0}) {
    try_side(a.operands[0], stretch.a, false);
  }
  if (const std::optional<NodeId>& b = nodes.b[0]; b && nodes.b.size() == 1) try_side(*b, stretch.any_b(), true);
}

/// Simplifying makes equal As, and equal scales, one node. A lone product has nothing to gain by it.
BlockSums find_blocks(const Graph& written) {
  Graph aligned = align_products(written);
  if (std::ranges::count_if(aligned.nodes, is_product) == 1) return find_sums(aligned);
  simplify(aligned);
  auto first = static_cast<NodeId>(std::ranges::find_if(aligned.nodes, is_product) - aligned.nodes.begin());
  remove_dead_nodes(aligned, {&first});

  BlockSums sums = find_sums(aligned);
  std::vector<NodeId*> roots;
  for (std::vector<ScaledProduct>& block : sums.blocks) {
    for (ScaledProduct& product : block) {
      roots.insert(roots.end(), {&product.a, &product.b});
      if (product.scale) roots.push_back(&*product.scale);
      for (NodeId& scales : product.block_scales) roots.push_back(&scales);
    }
  }
  for (NodeId& operand : sums.model.operands) roots.push_back(&operand);
  simplify(sums.graph, roots);
  return sums;
}

}  // namespace

Joined join_products(const Graph& written, std::span<const Input> inputs) {
  auto [graph, blocks, model] = find_blocks(written);
  Product product{.fast_accum = std::ranges::all_of(
                      written.nodes, [](const Node& node) { return !is_product(node) || node.fast_accum; })};
  product.ragged = ragged_axis(model);
  product.rows = model.shape;
  product.rows.pop_back();
  for (const std::vector<ScaledProduct>& block : blocks) {
    product.block_starts.push_back(product.n() + graph.nodes[block[0].b].shape.back());
  }
  std::vector<StretchNodes> stretches = share_stretches(blocks);
  product.subtotals = order_by_scalings(stretches);
  add_stretches(graph, inputs, stretches, model.factor_types, product);
  find_sparse_weights(graph, inputs, product);
  if (product.ragged != Ragged::None) product.ends = find_vector(graph, inputs, model.operands[2], product.computed);
  if (product.ragged != Ragged::None && stretches.size() == 1) find_gather(graph, inputs, stretches[0], product);

  if (product.k() >= kSizeLimit) {
    throw OperandError(fmt::format("the products' inner sizes add up to {}, and must stay below 2^31", product.k()));
  }

  std::vector<NodeId*> roots;
  roots.reserve(product.computed.size());
  for (ComputedFactor& computed : product.computed) roots.push_back(&computed.node);
  for (Stretch& stretch : product.stretches) {
    for (std::optional<Factor>& b : stretch.b) {
      if (b && b->node) roots.push_back(&*b->node);
    }
  }
  for (Subtotal& subtotal : product.subtotals) {
    for (Scaling& scaling : subtotal.scalings) {
      if (scaling.scale) roots.push_back(&*scaling.scale);
    }
  }
  merge_sums_of_exponentials(graph, kWidestTile);
  remove_dead_nodes(graph, roots);
  return {std::move(graph), std::move(product)};
}

}  // namespace epifuse
