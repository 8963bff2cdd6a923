#include "lower/lower.h"

#include <algorithm>
#include <deque>

#include "ir/types.h"
#include "lower/cell_builder.h"
#include "lower/feedback.h"
#include "lower/gemms.h"
#include "lower/partials.h"

namespace epifuse {
namespace {

constexpr int kRunLength = 8;

/// One attempt, which holds as long as the frames do.
class Lowering {
 public:
  Lowering(const Problem& problem, const std::set<NodeId>& evicted, Frames& frames)
      : graph_(problem.graph),
        product_(problem.product),
        frames_(frames),
        facts_{problem, place_nodes(problem, evicted, frames)},
        levels_(graph_.nodes.size()) {
    for (int frame = 0; frame < frames.size(); ++frame) builders_.emplace_back(facts_, frames, frame);
  }

  Cells run() && {
    refuse_wide_feedback(graph_, facts_.placements);
    const std::vector<bool> is_reread = find_reread();
    for (const ComputedFactor& factor : product_.computed) add_temporary(factor.dtype, {factor.elements});
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) prepare(id, is_reread[id]);
    for (int index = 0; index < std::ssize(product_.computed); ++index) {
      const ComputedFactor& factor = product_.computed[index];
      store(factor.node, {Buffer::Kind::Workspace, index}, factor.dtype, factor.strides);
    }
    for (int index = 0; index < std::ssize(graph_.outputs); ++index) {
      const Tensor& tensor = facts_.problem.outputs[index];
      store(graph_.outputs[index].node, {Buffer::Kind::Output, index}, tensor.dtype, tensor.strides);
    }

    std::vector<Segment> segments;
    segments.reserve(builders_.size());
    for (CellBuilder& builder : builders_) segments.push_back(builder.finish_segment());
    merge_related(frames_, segments);
    cells_.gemms = make_gemms(product_, frames_, std::move(segments));
    std::erase_if(cells_.before, [](const auto& kernel) { return kernel.empty(); });
    std::erase_if(cells_.after, [](const auto& kernel) { return kernel.empty(); });
    return std::move(cells_);
  }

 private:
  [[nodiscard]] Site site(NodeId id) const { return facts_.placements[id].site; }

  /// Whether a node's elements are read within tiles or loops, or many times each. A reduction there is computed once,
  /// by a sweep of its own.
  [[nodiscard]] std::vector<bool> find_reread() const {
    std::vector<bool> is_reread(graph_.nodes.size());
    for (const Subtotal& subtotal : product_.subtotals) {
      for (const Scaling& scaling : subtotal.scalings) {
        if (scaling.scale) is_reread[*scaling.scale] = true;
      }
    }
    for (auto id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) {
      const Node& node = graph_.nodes[id];
      const bool rereads = node.kind == NodeKind::Expand || node.kind == NodeKind::Reduce ||
                           node.kind == NodeKind::Gather || node.kind == NodeKind::Scatter;
      if (is_reread[id] || site(id) == Site::Tile || rereads) {
        for (const NodeId operand : node.operands) is_reread[operand] = true;
      }
    }
    return is_reread;
  }

  /// Puts into the workspace what the node's users will find there.
  void prepare(NodeId id, bool is_reread) {
    const Node& node = graph_.nodes[id];
    for (const NodeId operand : node.operands) {
      const bool is_swept = site(operand) != Site::Tile && facts_.stored.contains(operand);
      levels_[id] = std::max(levels_[id], levels_[operand] + (is_swept ? 1 : 0));
      if (graph_.nodes[operand].kind == NodeKind::Scatter) {
        graph_.source->fail(node.location, "the result of index_copy() can only be returned",
                            "Use its source instead.");
      }
      if (site(id) != Site::Late || site(operand) != Site::Tile || node.kind == NodeKind::Scatter) continue;
      if (node.kind != NodeKind::Reduce || !store_partials(id)) store_whole(operand);
    }
    if (node.kind == NodeKind::Reduce && site(id) != Site::Tile && is_reread) store_whole(id);
    if (node.kind == NodeKind::Scatter && site(node.operands[1]) != Site::Free) {
      graph_.source->fail(node.location, "the indices of index_copy() cannot depend on a product", "Make two calls.");
    }
  }

  Buffer add_temporary(DType dtype, const Shape& shape) {
    cells_.temporaries.push_back({dtype, element_count(shape)});
    return {Buffer::Kind::Workspace, static_cast<int>(cells_.temporaries.size()) - 1};
  }

  void store_whole(NodeId id) {
    if (facts_.stored.contains(id)) return;
    const Node& node = graph_.nodes[id];
    const Buffer buffer = add_temporary(node.dtype, node.shape);
    store(id, buffer, node.dtype, contiguous_strides(node.shape));
    facts_.stored[id] = buffer;
  }

  bool store_partials(NodeId id) {
    const Node& node = graph_.nodes[id];
    const NodeId operand = node.operands[0];
    std::vector<ReducedPatch> patches;
    try {
      patches = take_apart(graph_, id, patches_of(facts_.placements[operand]), frames_);
    } catch (const Inexpressible&) {
      return false;
    }
    std::vector<Partial> partials = find_partials(facts_.problem, id, patches, frames_);
    if (partials.empty()) return false;
    const Buffer buffer = facts_.partials[id] = add_temporary(partial_type(node), node.shape);
    for (std::size_t i = 0; i < patches.size(); ++i) {
      CellBuilder& builder = builders_[patches[i].frame];
      partials[i].buffer = buffer;
      partials[i].value = builder.value_of(operand, patches[i].index);
      partials[i].per_window = builder.is_per_window(patches[i].index);
      builder.segment().partials.push_back(std::move(partials[i]));
    }
    return true;
  }

  /// A caller's tensor may be an input too. It is written last, so fresh outputs beside it go first, if they can.
  [[nodiscard]] bool is_written_early(Buffer buffer) const {
    const std::set<int>& given = facts_.problem.given_outputs;
    return buffer.kind == Buffer::Kind::Workspace || (!given.empty() && !given.contains(buffer.index));
  }

  /// A value of the tiles that is computed from this one element by element, or else this one. Such tiles have each of
  /// its elements at hand, as they do a dropout's mask, and store them faster than a sweep would.
  [[nodiscard]] NodeId tile_reader_of(NodeId id) const {
    std::set<NodeId> derived = {id};
    for (NodeId reader = id + 1; reader < std::ssize(graph_.nodes) && graph_.nodes[id].kind == NodeKind::Pointwise;
         ++reader) {
      const Node& node = graph_.nodes[reader];
      const auto is_derived = [&](NodeId operand) { return derived.contains(operand); };
      if ((node.kind != NodeKind::Pointwise && node.kind != NodeKind::Cast) ||
          std::ranges::none_of(node.operands, is_derived))
        continue;
      const Placement& placement = facts_.placements[reader];
      if (placement.site == Site::Tile && placement.obstacle < 0 && !placement.is_spread) return reader;
      derived.insert(reader);
    }
    return id;
  }

  void store(NodeId id, Buffer buffer, DType dtype, const Shape& strides) {
    const NodeId source = graph_.nodes[id].kind == NodeKind::Scatter ? graph_.nodes[id].operands[2] : id;
    const NodeId host = site(id) == Site::Free && buffer.kind == Buffer::Kind::Output ? tile_reader_of(source) : source;
    if (site(host) == Site::Tile) {
      for (const Patch& patch : patches_of(facts_.placements[host])) {
        builders_[patch.frame].store(id, patch.index, buffer, dtype, strides);
      }
      return;
    }
    const std::int64_t elements = element_count(graph_.nodes[source].shape);
    if (elements == 0) return;
    Sweep sweep = make_sweep(id, buffer, dtype, strides, 1);
    if (suits_runs(sweep, graph_.nodes[id].shape, strides)) sweep = make_sweep(id, buffer, dtype, strides, kRunLength);
    auto& kernels = site(id) == Site::Free && is_written_early(buffer) ? cells_.before : cells_.after;
    const std::size_t level = levels_[id] + (facts_.stored.contains(id) ? 1 : 0);
    kernels.resize(std::max(kernels.size(), level + 1));
    kernels[level].push_back(std::move(sweep));
  }

  [[nodiscard]] Sweep make_sweep(NodeId id, Buffer buffer, DType dtype, const Shape& strides, int run_length) const {
    const std::int64_t runs = element_count(graph_.nodes[id].shape) / run_length;
    CellBuilder builder(facts_, runs);
    for (int i = 0; i < run_length; ++i) builder.store(id, Affine::of(0, run_length) + i, buffer, dtype, strides);
    return {runs, std::move(builder.segment().body)};
  }

  /// A large operand moves near memory's speed if each thread computes a run of neighbours, and stores them at once.
  [[nodiscard]] bool suits_runs(const Sweep& sweep, const Shape& shape, const Shape& strides) const {
    constexpr std::int64_t kFewestElements = 4096;
    constexpr std::size_t kMostCells = 100;
    const Buffer buffer = sweep.body.stores[0].buffer;
    return buffer.kind == Buffer::Kind::Workspace && buffer.index < std::ssize(product_.computed) &&
           sweep.elements >= kFewestElements && strides.back() == 1 && shape.back() % kRunLength == 0 &&
           sweep.body.cells.size() <= kMostCells &&
           std::ranges::count(sweep.body.cells, CellKind::Loop, &Cell::kind) == 0;
  }

  const Graph& graph_;
  const Product& product_;
  Frames& frames_;
  LoweringFacts facts_;
  /// The most sweeps that must run, one after another, before each node can be computed.
  std::vector<std::size_t> levels_;
  std::deque<CellBuilder> builders_;
  Cells cells_;
};

/// Returns whether that evicts anything new. The product cannot leave the tiles, so its users go in its stead.
bool evict(const Graph& graph, NodeId culprit, std::set<NodeId>& evicted) {
  if (graph.nodes[culprit].kind != NodeKind::Block) return evicted.insert(culprit).second;
  const std::size_t before = evicted.size();
  for (NodeId id = culprit; id < std::ssize(graph.nodes); ++id) {
    if (std::ranges::count(graph.nodes[id].operands, culprit) > 0) evicted.insert(id);
  }
  return evicted.size() > before;
}

}  // namespace

Cells lower(const Problem& problem) {
  std::set<NodeId> evicted;
  Frames frames(problem.product);
  while (true) {
    try {
      return Lowering(problem, evicted, frames).run();
    } catch (const Restart&) {
      continue;
    } catch (const Evict& eviction) {
      if (!evict(problem.graph, eviction.node, evicted)) {
        problem.graph.source->fail(problem.graph.nodes[eviction.node].location,
                                   "this cuts the product into too many pieces for one GEMM pass",
                                   "return fewer slices, and slice them further afterwards");
      }
      frames = Frames(problem.product);
    }
  }
}

}  // namespace epifuse
