#include "ir/join/align.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "ir/product.h"
#include "ir/types.h"
#include "lang/limits.h"

namespace epifuse {
namespace {

/// Each stretch costs tensor maps among the kernel's parameters, so a `cat` beyond this many is computed instead.
constexpr std::size_t kMostStretches = kMaxProducts;

Shape rows_of(const Node& product) { return {product.shape.begin(), product.shape.end() - 1}; }

/// The dim of a view's or a cast's operand that is, whole, the node's `dim`.
std::optional<int> dim_in_operand(const Node& node, const Shape& operand, int dim) {
  if (node.kind == NodeKind::Permute) return node.dims[dim];
  if (node.kind == NodeKind::Reshape) {
    const std::int64_t inner = contiguous_strides(node.shape)[dim];
    const Shape strides = contiguous_strides(operand);
    for (int candidate = 0; candidate < std::ssize(operand); ++candidate) {
      if (operand[candidate] == node.shape[dim] && strides[candidate] == inner) return candidate;
    }
    return std::nullopt;
  }
  const bool keeps_dims = node.kind == NodeKind::Cast || is_view(node.kind);
  return keeps_dims && operand[dim] == node.shape[dim] ? std::optional(dim) : std::nullopt;
}

class Aligner {
 public:
  explicit Aligner(const Graph& graph) : from_(graph), graph_{graph.source, {}, graph.outputs, graph.numbers} {
    for (const Node& node : graph.nodes) {
      if (node.kind != NodeKind::MatMul) continue;
      ++stretches_;
      has_block_scales_ = has_block_scales_ || !block_scales_of(node).empty();
      if (model_ == nullptr || (shares_b(*model_) && !shares_b(node))) model_ = &node;
    }
  }

  Graph run() && {
    std::vector<NodeId> copies;
    for (Node node : from_.nodes) {
      if (node.kind == NodeKind::MatMul) check(node);
      for (NodeId& operand : node.operands) operand = copies[operand];
      copies.push_back(node.kind == NodeKind::MatMul ? align(node) : graph_.add(std::move(node)));
    }
    for (GraphOutput& output : graph_.outputs) output.node = copies[output.node];
    return std::move(graph_);
  }

 private:
  /// A value that starts at `start` along some dim of a larger one.
  struct Piece {
    NodeId node;
    std::int64_t start;
  };

  /// The one matrix that all of B's batches are, if it is just expanded.
  static std::optional<NodeId> matrix_of(const Graph& graph, NodeId b) {
    const Node& node = graph.nodes[b];
    const NodeId unexpanded = node.kind == NodeKind::Expand ? node.operands[0] : b;
    const Shape& shape = graph.nodes[unexpanded].shape;
    return element_count({shape.begin(), shape.end() - 2}) == 1 ? std::optional(unexpanded) : std::nullopt;
  }

  [[nodiscard]] bool shares_b(const Node& product) const {
    return ragged_axis(product) == Ragged::None && matrix_of(from_, product.operands[1]).has_value();
  }

  void check(const Node& product) const {
    const auto described = [&](const Node& node) {
      return fmt::format("{} @ {}", describe(node.factor_types[0], from_.nodes[node.operands[0]].shape),
                         describe(node.factor_types[1], from_.nodes[node.operands[1]].shape));
    };
    const auto refuse = [&](std::string_view difference, std::string_view remedy) {
      from_.source->fail(product.location,
                         fmt::format("this product, {}, cannot share a kernel with the one on line {}, {}: {}",
                                     described(product), model_->location.line, described(*model_), difference),
                         remedy);
    };
    if (product.factor_types != model_->factor_types) {
      refuse("their types differ", "Cast the operands of one to the other's types, or make two calls.");
    }
    if (has_block_scales_ && product.shape.size() > 2) {
      refuse("beside block scales no product may have batches", "Flatten the batches into rows, or make two calls.");
    }
    const Ragged axis = ragged_axis(product);
    if (axis != ragged_axis(*model_) || (axis != Ragged::None && product.operands[2] != model_->operands[2])) {
      refuse("they are not cut into the same groups", "Make two calls, and pass the first's result to the second.");
    }
    const Shape rows = rows_of(product);
    if (rows != rows_of(*model_) && !(shares_b(product) && element_count(rows) == element_count(rows_of(*model_)))) {
      refuse("their rows or batches differ", "Make two calls, and pass the first's result to the second.");
    }
  }

  NodeId view(NodeKind kind, NodeId of, const Shape& shape) {
    if (graph_.nodes[of].shape == shape) return of;
    return graph_.add({.kind = kind, .dtype = graph_.nodes[of].dtype, .shape = shape, .operands = {of}});
  }

  /// A group of K may start anywhere, so K must not be contiguous, and the tensor cores allow that only for 16 bits.
  /// float16 holds both kinds of fp8 exactly.
  Node with_wide_factors(Node product) {
    for (std::size_t side = 0; side < 2 && is_fp8(product.factor_types.at(side)); ++side) {
      const DType narrow = std::exchange(product.factor_types.at(side), DType::Float16);
      NodeId& operand = product.operands[side];
      if (views_an_input(operand)) continue;
      operand = graph_.add(
          {.kind = NodeKind::Cast, .shape = graph_.nodes[operand].shape, .operands = {operand}, .target = narrow});
    }
    return product;
  }

  /// A product that has none gets scales of 1.
  Node with_block_scales(Node product) {
    if (!block_scales_of(product).empty()) return product;
    for (const int side : {0, 1}) {
      Shape shape = graph_.nodes[product.operands[side]].shape;
      if (side == 1) std::swap(shape.rbegin()[0], shape.rbegin()[1]);
      for (std::int64_t& size : std::span(shape).last(2)) size = ceil_div(size, kScaleBlock);
      product.operands.push_back(graph_.add({.shape = shape, .value = 1.0}));
    }
    return product;
  }

  NodeId align(Node product) {
    if (ragged_axis(product) == Ragged::K) return graph_.add(with_wide_factors(std::move(product)));
    if (has_block_scales_) return graph_.add(with_block_scales(std::move(product)));
    const Shape written = product.shape;
    if (const Shape rows = rows_of(*model_); rows != rows_of(product)) {
      const auto shaped = [](Shape shape, std::int64_t height, std::int64_t width) {
        shape.back() = height;
        shape.push_back(width);
        return shape;
      };
      const std::int64_t k = graph_.nodes[product.operands[0]].shape.back();
      const NodeId matrix = matrix_of(graph_, product.operands[1]).value_or(product.operands[1]);
      const Shape own = graph_.nodes[matrix].shape;
      const NodeId b = view(NodeKind::Reshape, matrix, shaped(Shape(rows.size(), 1), own.rbegin()[1], own.back()));
      product.operands = {view(NodeKind::Reshape, product.operands[0], shaped(rows, rows.back(), k)),
                          view(NodeKind::Expand, b, shaped(rows, k, written.back()))};
      product.shape = shaped(rows, rows.back(), written.back());
    }
    const NodeId result = view(NodeKind::Reshape, split_along_k(product), written);
    graph_.nodes[result].name = product.name;
    return result;
  }

  NodeId split_along_k(const Node& product) {
    const int last = static_cast<int>(product.shape.size()) - 1;
    const int b_k = static_cast<int>(graph_.nodes[product.operands[1]].shape.size()) - 2;
    const std::vector<Piece> a = pieces_of(product.operands[0], last);
    const std::vector<Piece> b = pieces_of(product.operands[1], b_k);
    std::set<std::int64_t> ends = {graph_.nodes[product.operands[0]].shape.back()};
    for (const Piece& piece : a) ends.insert(piece.start);
    for (const Piece& piece : b) ends.insert(piece.start);
    ends.erase(0);
    if (ends.empty() || stretches_ + ends.size() - 1 > kMostStretches) return graph_.add(product);
    stretches_ += ends.size() - 1;

    NodeId total = 0;
    std::int64_t start = 0;
    for (const std::int64_t end : ends) {
      Node part = product;
      part.name.clear();
      part.operands[0] = cut(a, last, start, end);
      part.operands[1] = cut(b, b_k, start, end);
      const NodeId addend = graph_.add(std::move(part));
      total = start == 0 ? addend
                         : graph_.add({.kind = NodeKind::Pointwise,
                                       .dtype = product.dtype,
                                       .shape = product.shape,
                                       .operands = {total, addend},
                                       .location = product.location});
      start = end;
    }
    return total;
  }

  /// The pieces of a `cat` along `dim`, under whatever views and casts lie over it; or else the whole value.
  std::vector<Piece> pieces_of(NodeId whole, int dim) {
    std::vector<std::pair<NodeId, int>> above;
    NodeId id = whole;
    while (graph_.nodes[id].kind != NodeKind::Cat) {
      const Node& node = graph_.nodes[id];
      if (node.operands.size() != 1) return {{whole, 0}};
      const std::optional<int> inner = dim_in_operand(node, graph_.nodes[node.operands[0]].shape, dim);
      if (!inner) return {{whole, 0}};
      above.emplace_back(id, std::exchange(dim, *inner));
      id = node.operands[0];
    }
    const Node cat = graph_.nodes[id];
    if (cat.dims[0] != dim || cat.operands.size() > kMostStretches) return {{whole, 0}};

    std::vector<Piece> pieces;
    std::int64_t start = 0;
    for (NodeId piece : cat.operands) {
      const std::int64_t size = graph_.nodes[piece].shape[dim];
      for (auto step = above.rbegin(); step != above.rend(); ++step) {
        Node node = graph_.nodes[step->first];
        node.operands = {piece};
        node.shape[step->second] = size;
        piece = graph_.add(std::move(node));
      }
      pieces.push_back({piece, start});
      start += size;
    }
    // Pieces that are all computed anyway are better computed side by side, where they waste no part of a step.
    const auto is_in_place = [&](const Piece& piece) { return views_an_input(piece.node); };
    return std::ranges::any_of(pieces, is_in_place) ? pieces : std::vector<Piece>{{whole, 0}};
  }

  [[nodiscard]] bool views_an_input(NodeId id) const {
    while (is_view(graph_.nodes[id].kind)) id = graph_.nodes[id].operands[0];
    return graph_.nodes[id].kind == NodeKind::Input;
  }

  /// The elements from `start` up to `end`, which lie in one of the pieces.
  NodeId cut(const std::vector<Piece>& pieces, int dim, std::int64_t start, std::int64_t end) {
    const Piece& piece = std::ranges::upper_bound(pieces, start, {}, &Piece::start)[-1];
    const Node& whole = graph_.nodes[piece.node];
    if (whole.shape[dim] == end - start) return piece.node;
    Node slice{.kind = NodeKind::Slice,
               .dtype = whole.dtype,
               .shape = whole.shape,
               .operands = {piece.node},
               .dims = {dim},
               .start = start - piece.start};
    slice.shape[dim] = end - start;
    return graph_.add(std::move(slice));
  }

  const Graph& from_;
  Graph graph_;
  /// The product whose rows the others take: the first with a B for each batch, or else the first.
  const Node* model_ = nullptr;
  std::size_t stretches_ = 0;
  bool has_block_scales_ = false;
};

}  // namespace

Graph align_products(const Graph& graph) { return Aligner(graph).run(); }

}  // namespace epifuse
