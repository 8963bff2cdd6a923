// Follows one element of a value backwards through the graph, and writes down the cells that compute it.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "ir/problem.h"
#include "lower/cover.h"
#include "lower/indexer.h"

namespace epifuse {

/// What is known of the whole graph when bodies are built.
struct LoweringFacts {
  const Problem& problem;
  std::vector<Placement> placements;
  /// Values that are whole in a temporary, and reductions whose partials are in one.
  std::map<NodeId, Buffer> stored;
  std::map<NodeId, Buffer> partials;
};

class CellBuilder {
 public:
  /// For the threads of one frame.
  CellBuilder(const LoweringFacts& facts, Frames& frames, int frame);
  /// For a sweep over `elements`, which are numbered by cell 0.
  CellBuilder(const LoweringFacts& facts, std::int64_t elements);
  CellBuilder(const CellBuilder&) = delete;
  CellBuilder& operator=(const CellBuilder&) = delete;

  /// The cell for element `index` of `node`. Throws Restart or Evict.
  CellId value_of(NodeId node, const Affine& index);
  /// Stores that element to a tensor of the node's shape. A Scatter's elements are numbered as its source's.
  void store(NodeId node, const Affine& index, Buffer buffer, DType dtype, const Shape& strides);
  /// Whether `index` lacks one of the frame's digits, which can only be its window's.
  [[nodiscard]] bool is_per_window(const Affine& index) const;

  /// A sweep uses only its body.
  Segment& segment() { return segment_; }
  /// Puts the taps in order, adds their scalings, and gives the segment up. Throws Restart or Evict.
  Segment finish_segment();

 private:
  using Element = std::pair<NodeId, Affine>;

  /// An element whose operands are being built. `recipe` is its cell so far.
  struct Task {
    Element element;
    std::vector<Element> operands;
    Cell recipe;
    /// For a Cat: which piece ends where, counted from the element's coordinate.
    std::vector<Affine> piece_ends;
    /// For a Gather whose index is being built: the element, around the dim that the index picks from.
    std::optional<AroundDim> picked;
  };

  Task begin(const Element& element);
  void begin_view(const Node& node, Task& task);
  void begin_cat(const Node& node, Task& task);
  void begin_window(const Node& node, Task& task);
  void begin_loop(const Node& node, Task& task);
  Affine scattered(const Node& scatter, const Affine& index);
  void follow_index(Task& task);
  int tap_at(const Node& block, const Affine& index);
  CellId finish(Task& task);
  CellId select_piece(const Task& task, const std::vector<CellId>& pieces);
  CellId add(Cell cell);
  void check_width() const;
  [[nodiscard]] NodeId culprit() const;
  [[nodiscard]] const Node& node_at(NodeId id) const { return facts_.problem.graph.nodes[id]; }

  const LoweringFacts& facts_;
  Frames* frames_ = nullptr;
  int frame_ = 0;
  Segment segment_;
  Indexer indexer_;
  std::map<Element, CellId> built_;
  /// An explicit stack, as a graph may be thousands of nodes deep.
  std::vector<Task> tasks_;
};

}  // namespace epifuse
