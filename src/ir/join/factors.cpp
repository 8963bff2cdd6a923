#include "ir/join/factors.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "ir/problem.h"
#include "ir/types.h"
#include "lang/limits.h"

namespace epifuse {
namespace {

/// A sweep transposes this many times slower than a repack does.
constexpr double kSweepSlowness = 4;

/// Says whether strides can express the view.
bool apply_view(const Node& view, Factor& factor) {
  Shape strides = factor.strides;
  if (view.kind == NodeKind::Reshape) {
    const std::optional<Shape> reshaped = reshaped_strides(factor, view.shape);
    if (!reshaped) return false;
    strides = *reshaped;
  }
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    if (view.kind == NodeKind::Permute) strides[dim] = factor.strides[view.dims[dim]];
    if (view.kind == NodeKind::Expand && factor.shape[dim] != view.shape[dim]) strides[dim] = 0;
  }
  if (view.kind == NodeKind::Slice && element_count(view.shape) > 0) {
    const int dim = view.dims[0];
    factor.offset += view.start * strides[dim];
    if (view.shape[dim] > 1) strides[dim] *= view.step;
  }
  factor.shape = view.shape;
  factor.strides = std::move(strides);
  return true;
}

class FactorFinder {
 public:
  FactorFinder(const Graph& graph, std::span<const Input> inputs, DType dtype)
      : graph_(graph), inputs_(inputs), dtype_(dtype) {}

  /// A factor, and what must be computed for it.
  struct Found {
    Factor factor;
    std::optional<ComputedFactor> computed;
  };

  [[nodiscard]] Found find(NodeId id) const {
    std::vector<NodeId> views;
    for (; is_view(graph_.nodes[id].kind) || only_rounds(graph_.nodes[id]); id = graph_.nodes[id].operands[0]) {
      if (is_view(graph_.nodes[id].kind)) views.push_back(id);
    }
    const Node& base = graph_.nodes[id];
    const auto* input = base.kind == NodeKind::Input ? &std::get<Tensor>(inputs_[base.index]) : nullptr;
    Found found = input != nullptr && input->dtype == dtype_ ? Found{{*input, {Buffer::Kind::Input, base.index}}}
                                                             : compute(id, 1);
    for (auto view = views.rbegin(); view != views.rend(); ++view) {
      if (!apply_view(graph_.nodes[*view], found.factor)) found = compute(*view, 1);
    }
    return found;
  }

  /// A copy in which the dim `from_end` is contiguous. Batches that broadcast are not copied.
  [[nodiscard]] Found copy(NodeId id, int from_end) const {
    const Node& node = graph_.nodes[id];
    if (node.kind != NodeKind::Expand) return compute(id, from_end);
    Found found = compute(node.operands[0], from_end);
    apply_view(node, found.factor);
    return found;
  }

  /// The dim `from_end` is contiguous, and padded so that TMA can step along the others.
  [[nodiscard]] Found compute(NodeId id, int from_end) const {
    const Shape& shape = graph_.nodes[id].shape;
    Shape padded = shape;
    if (from_end == 2) std::swap(padded.rbegin()[0], padded.rbegin()[1]);
    if (!padded.empty()) padded.back() = round_up(padded.back(), kAlignment / bytes_of(dtype_));
    Shape strides = contiguous_strides(padded);
    if (from_end == 2) std::swap(strides.rbegin()[0], strides.rbegin()[1]);
    return {{{nullptr, dtype_, shape, strides}, {Buffer::Kind::Workspace}},
            ComputedFactor{id, dtype_, strides, element_count(padded)}};
  }

 private:
  /// Whether storing the operand does all that the node does. A cast to e5m2 also makes an input's infinities finite.
  [[nodiscard]] bool only_rounds(const Node& node) const {
    return node.kind == NodeKind::Cast && node.target == dtype_ && dtype_ != DType::Float8E5M2;
  }

  const Graph& graph_;
  std::span<const Input> inputs_;
  DType dtype_;
};

/// Whether TMA can read it along its lines, which are A's rows or B's columns, rather than along K.
bool is_line_major(const Factor& factor, int k_from_end) {
  const std::int64_t k_stride = factor.shape.end()[-k_from_end] > 1 ? factor.strides.end()[-k_from_end] : 0;
  return bytes_of(factor.dtype) == 2 && factor.strides.end()[k_from_end - 3] == 1 && k_stride * 2 % kAlignment == 0 &&
         factor.address() % kAlignment == 0;
}

/// The factor, with the number of its place in `computed` if it needs one.
Factor numbered(FactorFinder::Found found, std::vector<ComputedFactor>& computed) {
  if (const std::optional<ComputedFactor>& value = found.computed) {
    found.factor.buffer.index = static_cast<int>(std::ranges::find(computed, *value) - computed.begin());
    if (found.factor.buffer.index == std::ssize(computed)) computed.push_back(*value);
  }
  return std::move(found.factor);
}

}  // namespace

std::vector<Factor> find_factors(const Graph& graph, std::span<const Input> inputs, const std::vector<NodeId>& operands,
                                 DType dtype, int k_from_end, bool is_k_ragged, std::vector<ComputedFactor>& computed) {
  const FactorFinder finder(graph, inputs, dtype);
  std::vector<FactorFinder::Found> all;
  double line_major = 0;
  double others = 0;
  for (const NodeId operand : operands) {
    const Factor& factor = all.emplace_back(finder.find(operand)).factor;
    (is_line_major(factor, k_from_end) ? line_major : others) += static_cast<double>(element_count(factor.shape));
  }

  // One side's factors share a majorness, and the planner repacks only to K-major. So that it need not repack large
  // factors for the sake of small ones, those are copied here.
  const bool copies_others = line_major > kSweepSlowness * others;
  std::vector<Factor> factors;
  for (std::size_t i = 0; i < all.size(); ++i) {
    const Factor& factor = all[i].factor;
    if (is_k_ragged) {
      // No repack can follow, so what TMA cannot address is copied too.
      const bool overlaps = factor.strides.end()[-k_from_end] < factor.shape.end()[k_from_end - 3];
      if (overlaps || !is_line_major(factor, k_from_end)) all[i] = finder.compute(operands[i], 3 - k_from_end);
    } else if (copies_others && !is_line_major(factor, k_from_end)) {
      all[i] = finder.copy(operands[i], 3 - k_from_end);
    }
    factors.push_back(numbered(std::move(all[i]), computed));
  }
  return factors;
}

Factor find_vector(const Graph& graph, std::span<const Input> inputs, NodeId vector,
                   std::vector<ComputedFactor>& computed) {
  return numbered(FactorFinder(graph, inputs, graph.nodes[vector].dtype).find(vector), computed);
}

void find_sparse_weights(const Graph& graph, std::span<const Input> inputs, Product& product) {
  if (product.ragged != Ragged::None || product.stretches.size() > 1 || bytes_of(product.b_type()) > 2) return;
  // Whether each index of its first dim starts an aligned line of its own.
  const auto has_lines = [](const Factor& factor) {
    const Shape dense = contiguous_strides(factor.shape);
    for (std::size_t dim = 1; dim < dense.size(); ++dim) {
      if (factor.shape[dim] > 1 && factor.strides[dim] != dense[dim]) return false;
    }
    return factor.address() % kAlignment == 0 && factor.strides[0] >= dense[0] &&
           factor.strides[0] * bytes_of(factor.dtype) % kAlignment == 0;
  };
  for (const std::optional<Factor>& b : product.stretches[0].b) {
    if (!b || b->buffer.kind != Buffer::Kind::Workspace || product.sparse.contains(b->buffer.index)) continue;
    const Node& node = graph.nodes[product.computed[b->buffer.index].node];
    if (node.kind != NodeKind::Unpacked || node.shape[0] >= kSizeLimit / kPanelBytes) continue;

    const auto find = [&](NodeId id, DType dtype) {
      const FactorFinder finder(graph, inputs, dtype);
      FactorFinder::Found found = finder.find(id);
      if (found.factor.shape[0] == 1) found.factor.strides[0] = round_up(element_count(found.factor.shape), kAlignment);
      return numbered(has_lines(found.factor) ? found : finder.compute(id, 1), product.computed);
    };
    product.sparse[b->buffer.index] = {find(node.operands[1], b->dtype), find(node.operands[2], DType::UInt8)};
    if (node.operands.size() < 4) continue;
    const auto [bytes, to_compute] = FactorFinder(graph, inputs, DType::UInt8).find(node.operands[3]);
    if (to_compute || bytes.strides[0] != 1 || bytes.address() % kAlignment != 0 || node.shape[0] == 0) continue;
    const auto fours = node.dims.begin() + std::bit_width(static_cast<std::uint64_t>(node.shape[0] - 1));
    product.sparse[b->buffer.index].stepped = {bytes, {node.dims.begin(), fours}, {fours, node.dims.end()}};
  }
}

std::optional<GatheredRows> find_gathered_rows(const Graph& graph, std::span<const Input> inputs, NodeId a, DType dtype,
                                               std::vector<ComputedFactor>& computed) {
  const Node& gather = graph.nodes[a];
  if (gather.kind != NodeKind::Gather || gather.dims[0] != 0) return std::nullopt;
  const auto [table, to_compute] = FactorFinder(graph, inputs, dtype).find(gather.operands[0]);
  const auto is_narrow = [&](std::int64_t elements) {
    return elements >= 0 && elements * bytes_of(dtype) < kSizeLimit;
  };
  const auto is_aligned = [&](std::int64_t elements) { return elements * bytes_of(dtype) % kAlignment == 0; };
  if (to_compute || element_count(table.shape) == 0 || table.shape[0] >= kSizeLimit || !is_narrow(table.shape[1]) ||
      !is_narrow(table.strides[0]) || table.strides[1] != 1 || !is_aligned(table.strides[0]) ||
      !is_aligned(table.shape[1]) || table.address() % kAlignment != 0) {
    return std::nullopt;
  }
  NodeId indices = gather.operands[1];
  if (const Node& node = graph.nodes[indices];
      node.kind == NodeKind::Cast && graph.nodes[node.operands[0]].dtype == DType::Int32) {
    indices = node.operands[0];
  }
  return GatheredRows{table, find_vector(graph, inputs, indices, computed), gather.start};
}

}  // namespace epifuse
