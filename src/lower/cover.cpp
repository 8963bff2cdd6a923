#include "lower/cover.h"

#include <algorithm>
#include <numeric>

#include "ir/types.h"
#include "lower/indexer.h"
#include "lower/windows.h"

namespace epifuse {
namespace {

/// A thread stores a broadcast value at most this many times over.
constexpr std::int64_t kMostCopies = 4;

/// Whether each node's value is broadcast at some later point.
std::vector<bool> reaches_expand(const Graph& graph) {
  std::vector<bool> reaches(graph.nodes.size());
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    if (!reaches[id] && graph.nodes[id].kind != NodeKind::Expand) continue;
    for (const NodeId operand : graph.nodes[id].operands) reaches[operand] = true;
  }
  return reaches;
}

class Placer {
 public:
  Placer(const Problem& problem, Frames& frames)
      : graph_(problem.graph), product_(problem.product), frames_(frames), feeds_back_(reaches_expand(graph_)) {}

  std::vector<Placement> run(const std::set<NodeId>& evicted) && {
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      Site site = site_of(graph_.nodes[id]);
      // Which thread holds a gathered or a scattered element is known only at run time.
      const NodeKind kind = graph_.nodes[id].kind;
      const bool is_indexed = kind == NodeKind::Gather || kind == NodeKind::Scatter;
      if (site == Site::Tile && (evicted.contains(id) || is_indexed)) site = Site::Late;
      try {
        placements_.push_back(site == Site::Tile ? place(id) : Placement{site});
      } catch (const Inexpressible&) {
        throw Evict{id};
      }
    }
    return std::move(placements_);
  }

 private:
  [[nodiscard]] Site site_of(const Node& node) const {
    if (element_count(node.shape) == 0) return Site::Free;
    Site site = node.kind == NodeKind::Block ? Site::Tile : Site::Free;
    for (const NodeId operand : node.operands) site = std::max(site, placements_[operand].site);
    return site;
  }

  [[nodiscard]] Indexer indexer(const Patch& patch) const { return {&frames_, patch.frame, nullptr}; }
  [[nodiscard]] const Shape& operand_shape(const Node& node) const { return graph_.nodes[node.operands[0]].shape; }

  Placement place(NodeId id) {
    const Node& node = graph_.nodes[id];
    if (node.kind == NodeKind::Block) return place_block(node);
    if (node.kind == NodeKind::Cat) return place_cat(id);
    const Placement& from = leading_operand(node);
    if (node.kind == NodeKind::Reduce) return place_reduction(id, patches_of(from));

    Placement placement{Site::Tile, {}, from.obstacle, from.is_spread || node.kind == NodeKind::Expand};
    if (node.kind == NodeKind::Expand && element_count(node.shape) > kMostCopies * element_count(operand_shape(node))) {
      placement.obstacle = id;
      return placement;
    }
    for (const Patch& patch : from.patches) {
      for (Affine& index : follow(node, patch)) placement.patches.push_back({patch.frame, std::move(index)});
    }
    return placement;
  }

  [[nodiscard]] const Placement& leading_operand(const Node& node) const {
    return placements_[std::ranges::min(node.operands, {}, [&](NodeId operand) {
      const Placement& placement = placements_[operand];
      return std::tuple(placement.site != Site::Tile, placement.obstacle >= 0, placement.is_spread);
    })];
  }

  [[nodiscard]] Placement place_block(const Node& node) const {
    const std::int64_t start = product_.block_starts[node.index];
    Placement placement{Site::Tile};
    for (int frame = 0; frame < frames_.size(); ++frame) {
      for (const Affine& strip : frames_[frame].strips) {
        if (product_.block_at(strip.offset) != node.index) continue;
        placement.patches.push_back({frame, frames_[frame].row * node.shape.back() + strip + -start});
      }
    }
    return placement;
  }

  Placement place_cat(NodeId id) {
    const Node& node = graph_.nodes[id];
    const int dim = node.dims[0];
    Placement placement{Site::Tile};
    std::int64_t start = 0;
    for (const NodeId operand : node.operands) {
      const Shape& shape = graph_.nodes[operand].shape;
      const Placement& piece = placements_[operand];
      if (shape[dim] > 0 && piece.patches.empty()) return {Site::Tile, {}, id};
      for (const Patch& patch : piece.patches) {
        const AroundDim at = indexer(patch).around(patch.index, shape, dim);
        placement.patches.push_back({patch.frame, at.with(at.coordinate + start, node.shape[dim])});
      }
      start += shape[dim];
    }
    return placement;
  }

  Placement place_reduction(NodeId id, const std::vector<Patch>& patches) {
    Placement placement{Site::Tile};
    placement.windows = find_windows(graph_, id, patches, feeds_back_[id], frames_);
    for (const Window& window : placement.windows) placement.patches.push_back({window.frame, window.result});
    return placement.windows.empty() ? Placement{Site::Late} : placement;
  }

  /// Where the operand's elements `patch` are in the node's value: nowhere, in one place, or in several.
  std::vector<Affine> follow(const Node& node, const Patch& patch) {
    switch (node.kind) {
      case NodeKind::Permute: {
        const Shape permuted = contiguous_strides(node.shape);
        Shape strides(permuted.size());
        for (std::size_t dim = 0; dim < permuted.size(); ++dim) strides[node.dims[dim]] = permuted[dim];
        return {indexer(patch).restride(patch.index, operand_shape(node), strides)};
      }
      case NodeKind::Expand:
        return follow_expand(node, patch);
      case NodeKind::Slice:
        return follow_slice(node, patch);
      default:
        return {patch.index};
    }
  }

  std::vector<Affine> follow_expand(const Node& node, const Patch& patch) {
    const Shape strides = contiguous_strides(node.shape);
    std::vector<Affine> copies = {indexer(patch).restride(patch.index, operand_shape(node), strides)};
    for (std::size_t dim = 0; dim < strides.size(); ++dim) {
      const std::size_t count = copies.size();
      for (std::int64_t at = operand_shape(node)[dim]; at < node.shape[dim]; ++at) {
        for (std::size_t i = 0; i < count; ++i) copies.push_back(copies[i] + at * strides[dim]);
      }
    }
    return copies;
  }

  std::vector<Affine> follow_slice(const Node& node, const Patch& patch) {
    const int dim = node.dims[0];
    Indexer index = indexer(patch);
    const AroundDim at = index.around(patch.index, operand_shape(node), dim);
    const std::int64_t least = at.coordinate.offset;
    const std::int64_t greatest = index.greatest(at.coordinate);
    // The slice owns all up to where its next element would be, so that `0::2` and `1::2` need no cut at either end.
    const std::int64_t begin = node.start - node.start % node.step;
    const std::int64_t end = begin + node.shape[dim] * node.step;
    if (greatest < begin || least >= end) return {};
    if (least < begin) frames_.cut_at(patch.frame, at.coordinate, begin);
    if (greatest >= end) frames_.cut_at(patch.frame, at.coordinate, end);

    const Affine relative = at.coordinate + -begin;
    const std::int64_t wanted = node.start - begin;
    for (const AffineTerm& term : relative.terms) split_period(patch.frame, term, node.step);
    const Division parts = divide_or_cut(patch.frame, relative, node.step);
    if (index.greatest(parts.remainder) < wanted || parts.remainder.offset > wanted) return {};
    if (!parts.remainder.terms.empty()) {
      frames_.cut_at(patch.frame, parts.remainder, parts.remainder.offset < wanted ? wanted : wanted + 1);
    }
    return {at.with(parts.quotient, node.shape[dim])};
  }

  /// If `term` goes through the remainders by `step` more than once, makes a digit of one round.
  void split_period(int frame, const AffineTerm& term, std::int64_t step) {
    const std::int64_t size = frames_[frame].digits[term.variable].size;
    const std::int64_t period = step / std::gcd(step, term.step);
    if (period == 1 || size <= period) return;
    if (size % period == 0) frames_.split(frame, term.variable, period);
    frames_.cut(frame, term.variable, size - size % period);
  }

  Division divide_or_cut(int frame, const Affine& index, std::int64_t unit) {
    try {
      return Indexer(&frames_, frame, nullptr).divide(index, unit);
    } catch (const Inexpressible&) {
      const auto term = std::ranges::find_if(index.terms, [&](const AffineTerm& t) { return t.step % unit != 0; });
      frames_.cut(frame, term->variable, 1);
    }
  }

  const Graph& graph_;
  const Product& product_;
  Frames& frames_;
  std::vector<bool> feeds_back_;
  std::vector<Placement> placements_;
};

}  // namespace

std::vector<Placement> place_nodes(const Problem& problem, const std::set<NodeId>& evicted, Frames& frames) {
  return Placer(problem, frames).run(evicted);
}

const std::vector<Patch>& patches_of(const Placement& placement) {
  if (placement.obstacle >= 0) throw Evict{placement.obstacle};
  return placement.patches;
}

}  // namespace epifuse
