#include "lower/cell_builder.h"

#include <algorithm>
#include <limits>

#include "ir/convert.h"
#include "ir/types.h"
#include "lower/windows.h"

namespace epifuse {
namespace {

/// Slices of slices can need a value at ever more elements.
constexpr std::size_t kMostCells = std::size_t{1} << 18;

Cell load(Buffer buffer, DType stored, Affine address) {
  return {.kind = CellKind::Load,
          .dtype = compute_type(stored),
          .stored = stored,
          .buffer = buffer,
          .address = std::move(address)};
}

/// The strides, in its operand, of the dims of a Permute, an Expand or a Slice.
Shape strides_in_operand(const Node& view, const Shape& operand) {
  const Shape dense = contiguous_strides(operand);
  Shape strides = dense;
  for (std::size_t dim = 0; dim < dense.size(); ++dim) {
    if (view.kind == NodeKind::Permute) strides[dim] = dense[view.dims[dim]];
    if (view.kind == NodeKind::Expand && operand[dim] == 1) strides[dim] = 0;
  }
  if (view.kind == NodeKind::Slice) strides[view.dims[0]] *= view.step;
  return strides;
}

}  // namespace

CellBuilder::CellBuilder(const LoweringFacts& facts, Frames& frames, int frame)
    : facts_(facts),
      frames_(&frames),
      frame_(frame),
      segment_{frames[frame].digits},
      indexer_(&frames, frame, &segment_.body.cells) {
  for (const Digit& digit : segment_.digits) add({.kind = CellKind::Digit, .size = digit.size});
}

CellBuilder::CellBuilder(const LoweringFacts& facts, std::int64_t elements)
    : facts_(facts), indexer_(nullptr, 0, &segment_.body.cells) {
  add({.kind = CellKind::Digit, .size = elements});
}

CellId CellBuilder::add(Cell cell) {
  segment_.body.cells.push_back(std::move(cell));
  return static_cast<CellId>(segment_.body.cells.size()) - 1;
}

bool CellBuilder::is_per_window(const Affine& index) const { return index.terms.size() < segment_.digits.size(); }

void CellBuilder::store(NodeId node, const Affine& index, Buffer buffer, DType dtype, const Shape& strides) {
  const bool scatters = node_at(node).kind == NodeKind::Scatter;
  const NodeId source = scatters ? node_at(node).operands[2] : node;
  CellId value = value_of(source, index);
  const Cell& last = segment_.body.cells[value];
  // Storing converts anyway.
  if (last.kind == CellKind::Cast && last.stored == dtype &&
      segment_.body.cells[last.operands[0]].dtype == last.dtype) {
    value = last.operands[0];
  }
  try {
    const Affine element = scatters ? scattered(node_at(node), index) : index;
    const Affine address = indexer_.restride(element, node_at(node).shape, strides);
    segment_.body.stores.push_back({buffer, dtype, address, value, is_per_window(index)});
  } catch (const Inexpressible&) {
    throw Evict{source};
  }
}

/// Where an element of the source goes.
Affine CellBuilder::scattered(const Node& scatter, const Affine& index) {
  const std::int64_t size = scatter.shape[scatter.dims[0]];
  const AroundDim at = indexer_.around(index, node_at(scatter.operands[2]).shape, scatter.dims[0]);
  return at.with(indexer_.checked(value_of(scatter.operands[1], at.coordinate), 0, size), size);
}

CellId CellBuilder::value_of(NodeId node, const Affine& index) {
  const Element wanted{node, index};
  try {
    if (!built_.contains(wanted)) tasks_.push_back(begin(wanted));
    while (!tasks_.empty()) {
      const std::vector<Element>& operands = tasks_.back().operands;
      const auto missing = std::ranges::find_if(operands, [&](const Element& e) { return !built_.contains(e); });
      if (missing != operands.end()) {
        tasks_.push_back(begin(*missing));
        continue;
      }
      if (tasks_.back().picked) {
        follow_index(tasks_.back());
        continue;
      }
      built_[tasks_.back().element] = finish(tasks_.back());
      tasks_.pop_back();
      if (built_.size() > kMostCells) {
        facts_.problem.graph.source->fail(node_at(node).location,
                                          "this needs too many different elements of its operands",
                                          "combine fewer shifted slices");
      }
    }
  } catch (const Inexpressible&) {
    throw Evict{tasks_.empty() ? node : culprit()};
  }
  return built_.at(wanted);
}

/// The nearest node under way that joins Tile values: alone, each of them is where its own patches say.
NodeId CellBuilder::culprit() const {
  const auto is_tile = [&](NodeId id) { return facts_.placements[id].site == Site::Tile; };
  for (auto task = tasks_.rbegin(); task != tasks_.rend(); ++task) {
    const Node& node = node_at(task->element.first);
    const bool joins = node.kind == NodeKind::Pointwise && std::ranges::count_if(node.operands, is_tile) > 1;
    if (joins || node.kind == NodeKind::Reduce) return task->element.first;
  }
  return tasks_.front().element.first;
}

CellBuilder::Task CellBuilder::begin(const Element& element) {
  const auto& [id, index] = element;
  const Node& node = node_at(id);
  Task task{element, {}, {.dtype = node.dtype, .op = node.op, .reduction = node.reduction}};
  Cell& cell = task.recipe;
  const bool is_own = frames_ != nullptr && facts_.placements[id].site == Site::Tile;
  if (const auto stored = facts_.stored.find(id); stored != facts_.stored.end() && !is_own) {
    cell = load(stored->second, node.dtype, index);
    return task;
  }
  switch (node.kind) {
    case NodeKind::Block:
      cell.kind = CellKind::Sum;
      cell.index = tap_at(node, index);
      break;
    case NodeKind::Input: {
      const auto& tensor = std::get<Tensor>(facts_.problem.inputs[node.index]);
      cell =
          load({Buffer::Kind::Input, node.index}, tensor.dtype, indexer_.restride(index, node.shape, tensor.strides));
      break;
    }
    case NodeKind::Constant:
    case NodeKind::Number:
      cell.kind = node.kind == NodeKind::Constant ? CellKind::Constant : CellKind::Number;
      cell.value = node.value;
      cell.index = node.index;
      break;
    case NodeKind::Arange:
      cell.kind = CellKind::Position;
      cell.address = index;
      break;
    case NodeKind::Pointwise:
    case NodeKind::Cast:
      cell.kind = node.kind == NodeKind::Cast ? CellKind::Cast : CellKind::Pointwise;
      cell.stored = node.target;
      for (const NodeId operand : node.operands) task.operands.emplace_back(operand, index);
      break;
    case NodeKind::Reduce:
      is_own ? begin_window(node, task) : begin_loop(node, task);
      break;
    case NodeKind::Gather:
      task.picked = indexer_.around(index, node.shape, node.dims[0]);
      task.operands = {{node.operands[1], task.picked->coordinate}};
      break;
    case NodeKind::Unpacked:
      task.operands = {{node.operands[0], index}};
      break;
    case NodeKind::Cat:
      begin_cat(node, task);
      break;
    default:
      begin_view(node, task);
  }
  return task;
}

void CellBuilder::begin_view(const Node& node, Task& task) {
  const Shape& operand = node_at(node.operands[0]).shape;
  Affine index = task.element.second;
  if (node.kind != NodeKind::Reshape) index = indexer_.restride(index, node.shape, strides_in_operand(node, operand));
  if (node.kind == NodeKind::Slice) index.offset += node.start * contiguous_strides(operand)[node.dims[0]];
  task.operands = {{node.operands[0], index}};
}

void CellBuilder::begin_cat(const Node& node, Task& task) {
  const int dim = node.dims[0];
  const AroundDim at = indexer_.around(task.element.second, node.shape, dim);
  const std::int64_t greatest = indexer_.greatest(at.coordinate);
  std::int64_t end = 0;
  for (const NodeId piece : node.operands) {
    const std::int64_t size = node_at(piece).shape[dim];
    end += size;
    if (size == 0 || end <= at.coordinate.offset || end - size > greatest) continue;
    if (end <= greatest && frames_ != nullptr && facts_.placements[task.element.first].site == Site::Tile) {
      if (at.coordinate.terms.back().variable >= std::ssize(segment_.digits)) throw Inexpressible{};
      frames_->cut_at(frame_, at.coordinate, end);
    }
    task.operands.emplace_back(piece, at.with(indexer_.clamp(at.coordinate + (size - end), size), size));
    task.piece_ends.push_back(at.coordinate + -end);
  }
}

void CellBuilder::begin_window(const Node& node, Task& task) {
  const std::vector<Window>& windows = facts_.placements[task.element.first].windows;
  const auto window = std::ranges::find_if(windows, [&](const Window& g) {
    return g.result == task.element.second && (*frames_)[g.frame].congruent((*frames_)[frame_]);
  });
  if (window == windows.end()) throw Inexpressible{};
  if (window->digit >= 0) {
    if (segment_.window_digit >= 0 && segment_.window_digit != window->digit) throw Evict{task.element.first};
    segment_.window_digit = window->digit;
    check_width();
  }
  task.recipe.kind = CellKind::Window;
  task.recipe.across_window = window->digit >= 0;
  for (const Affine& member : window->members) task.operands.emplace_back(node.operands[0], member);
}

void CellBuilder::begin_loop(const Node& node, Task& task) {
  const auto& [id, index] = task.element;
  const Shape& operand = node_at(node.operands[0]).shape;
  Cell& loop = task.recipe;
  loop.kind = CellKind::Loop;
  loop.size = element_count(operand) / element_count(node.shape);
  const CellId counter = add({.kind = CellKind::Digit, .size = loop.size});
  loop.operands = {counter};
  if (const auto partials = facts_.partials.find(id); partials != facts_.partials.end()) {
    loop.buffer = partials->second;
    const Affine address = index + Affine::of(counter, element_count(node.shape));
    loop.operands.push_back(add(load(loop.buffer, partial_type(node), address)));
  } else if (loop.size == 0) {
    loop.operands.push_back(add({.dtype = node.dtype, .value = cast(Number(false), node.dtype)}));
  } else {
    Shape reduced(operand.size(), 1);
    for (const int dim : node.dims) reduced[dim] = operand[dim];
    const Shape strides = contiguous_strides(operand);
    task.operands = {{node.operands[0], indexer_.restride(index, node.shape, strides) +
                                            indexer_.restride(Affine::of(counter), reduced, strides)}};
  }
}

/// Once a Gather's index has its cell, the element that it names is all that is left to build.
void CellBuilder::follow_index(Task& task) {
  const Node& node = node_at(task.element.first);
  const std::int64_t size = node_at(node.operands[0]).shape[node.dims[0]];
  const Affine coordinate = indexer_.checked(built_.at(task.operands[0]), node.start, size);
  task.operands = {
      {node.operands[0], std::exchange(task.picked, std::nullopt).value_or(AroundDim{}).with(coordinate, size)}};
}

Segment CellBuilder::finish_segment() {
  const std::vector<Affine> unsorted = segment_.taps;
  std::ranges::sort(segment_.taps);
  for (Cell& cell : segment_.body.cells) {
    if (cell.kind != CellKind::Sum) continue;
    cell.index = static_cast<int>(std::ranges::find(segment_.taps, unsorted[cell.index]) - segment_.taps.begin());
  }

  const Product& product = facts_.problem.product;
  for (const Subtotal& subtotal : product.subtotals) {
    std::vector<TapScaling> scalings;
    for (const Affine& tap : segment_.taps) {
      const int block = product.block_at(tap.offset);
      const auto& [is_kept, scale] = subtotal.scalings[block];
      scalings.push_back({is_kept});
      if (!scale) continue;
      const Affine row = (*frames_)[frame_].row * node_at(*scale).shape.back();
      scalings.back().scale = value_of(*scale, row + tap + -product.block_starts[block]);
    }
    segment_.scalings.push_back(std::move(scalings));
  }
  return std::move(segment_);
}

int CellBuilder::tap_at(const Node& block, const Affine& index) {
  const Frame& frame = (*frames_)[frame_];
  const auto [row, column] = indexer_.divide(index, block.shape.back());
  for (const Affine* part : {&row, &column}) {
    if (!part->terms.empty() && part->terms.back().variable >= std::ssize(frame.digits)) throw Inexpressible{};
  }
  if (row != frame.row || uses_axis(frame, column, Axis::Row)) {
    facts_.problem.graph.source->fail(
        node_at(culprit()).location,
        "this cannot run as one GEMM pass: it combines different rows of the product, which are in different tiles",
        "return the values that it combines as separate outputs, and combine them afterwards");
  }
  segment_.taps.push_back(column + facts_.problem.product.block_starts[block.index]);
  check_width();
  return static_cast<int>(segment_.taps.size()) - 1;
}

void CellBuilder::check_width() const {
  if (std::ssize(segment_.taps) * narrowest_tap(segment_) > kWidestTile) throw Inexpressible{};
  if (segment_.taps.size() * facts_.problem.product.stretches.size() > kMostBSources) throw Inexpressible{};
}

CellId CellBuilder::finish(Task& task) {
  std::vector<CellId> operands;
  operands.reserve(task.operands.size());
  for (const Element& operand : task.operands) operands.push_back(built_.at(operand));

  // Views, cats and gathers leave their recipes as they were.
  CellId id = 0;
  if (task.recipe.kind == CellKind::Constant && !operands.empty()) {
    id = select_piece(task, operands);
  } else {
    task.recipe.operands.insert(task.recipe.operands.end(), operands.begin(), operands.end());
    id = add(std::move(task.recipe));
  }
  std::string& name = segment_.body.cells[id].name;
  if (name.empty()) name = node_at(task.element.first).name;
  return id;
}

CellId CellBuilder::select_piece(const Task& task, const std::vector<CellId>& pieces) {
  CellId value = pieces.back();
  for (std::size_t i = pieces.size() - 1; i-- > 0;) {
    const CellId past_end = add({.kind = CellKind::Position, .address = task.piece_ends[i]});
    const CellId zero = add({.value = std::int64_t{0}});
    const CellId inside =
        add({.kind = CellKind::Pointwise, .dtype = DType::Bool, .operands = {past_end, zero}, .op = Op::Less});
    value = add({.kind = CellKind::Pointwise,
                 .dtype = task.recipe.dtype,
                 .operands = {inside, pieces[i], value},
                 .op = Op::Where});
  }
  return value;
}

}  // namespace epifuse
