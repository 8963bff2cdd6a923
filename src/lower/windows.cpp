#include "lower/windows.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "ir/types.h"
#include "lower/indexer.h"

namespace epifuse {
namespace {

/// A window this small goes to one thread, as taps, rather than be padded to a fragment.
constexpr std::int64_t kMostUnrolled = 8;

bool is_worth_a_window(const Frame& frame, const ReducedPatch& patch, std::int64_t addends) {
  if (!uses_axis(frame, patch.result, Axis::Column)) return false;
  const bool is_innermost = patch.addend.terms.empty() || patch.addend.uses(static_cast<int>(frame.digits.size()) - 1);
  return addends <= kMostUnrolled || is_innermost;
}

/// Leaves a patch one reduced digit at most, the largest. The values of the others become taps.
void unroll_surplus_digits(const ReducedPatch& patch, std::int64_t addends, Frames& frames) {
  const Frame& frame = frames[patch.frame];
  const bool unrolls_all = addends <= kMostUnrolled && uses_axis(frame, patch.result, Axis::Column);
  if (std::ssize(patch.addend.terms) <= (unrolls_all ? 0 : 1)) return;
  const auto size = [&](const AffineTerm& term) { return frame.digits[term.variable].size; };
  frames.cut(patch.frame, std::ranges::min(patch.addend.terms, {}, size).variable, 1);
}

/// Refines until the patches of one window, each with one reduced digit at most, are in one frame.
void bring_together(const std::vector<const ReducedPatch*>& patches, Frames& frames) {
  const auto width = [&](const ReducedPatch* patch) {
    return patch->addend.terms.empty() ? 1 : frames[patch->frame].digits[patch->addend.terms[0].variable].size;
  };
  std::int64_t common = 0;
  for (const ReducedPatch* patch : patches) common = std::gcd(common, width(patch));
  for (const ReducedPatch* patch : patches) {
    if (width(patch) > common) frames.cut(patch->frame, patch->addend.terms[0].variable, common);
  }
  if (std::ssize(patches) * round_up(common, kFragmentSide) > kWidestTile) throw Inexpressible{};
  const ReducedPatch& first = *patches[0];
  for (const ReducedPatch* patch : patches) {
    if (!frames[patch->frame].congruent(frames[first.frame]) || patch->result != first.result) throw Inexpressible{};
    if (patch->frame != first.frame) frames.merge(first.frame, patch->frame);
  }
}

}  // namespace

bool uses_axis(const Frame& frame, const Affine& index, Axis axis) {
  return std::ranges::any_of(index.terms,
                             [&](const AffineTerm& term) { return frame.digits[term.variable].axis == axis; });
}

std::vector<ReducedPatch> take_apart(const Graph& graph, NodeId reduce, const std::vector<Patch>& patches,
                                     Frames& frames) {
  const Node& node = graph.nodes[reduce];
  const Shape& shape = graph.nodes[node.operands[0]].shape;
  Shape result_strides = contiguous_strides(node.shape);
  Shape addend_strides(shape.size());
  std::int64_t addends = 1;
  for (auto dim = node.dims.rbegin(); dim != node.dims.rend(); ++dim) {
    result_strides[*dim] = 0;
    addend_strides[*dim] = addends;
    addends *= shape[*dim];
  }
  std::vector<ReducedPatch> parts;
  for (const Patch& patch : patches) {
    Indexer indexer(&frames, patch.frame, nullptr);
    parts.push_back({patch.frame, patch.index, indexer.restride(patch.index, shape, result_strides),
                     indexer.restride(patch.index, shape, addend_strides)});
    for (const AffineTerm& term : parts.back().addend.terms) {
      if (parts.back().result.uses(term.variable)) throw Inexpressible{};
    }
  }
  return parts;
}

std::vector<Window> find_windows(const Graph& graph, NodeId reduce, const std::vector<Patch>& patches, bool feeds_back,
                                 Frames& frames) {
  const Node& node = graph.nodes[reduce];
  const std::int64_t addends = element_count(graph.nodes[node.operands[0]].shape) / element_count(node.shape);
  if (addends > kWidestTile) return {};
  const std::vector<ReducedPatch> parts = take_apart(graph, reduce, patches, frames);
  bool is_wanted = feeds_back;
  for (const ReducedPatch& part : parts) {
    if (uses_axis(frames[part.frame], part.addend, Axis::Row)) return {};
    is_wanted = is_wanted || is_worth_a_window(frames[part.frame], part, addends);
  }
  if (!is_wanted) return {};

  std::map<std::int64_t, std::vector<const ReducedPatch*>> by_first_result;
  for (const ReducedPatch& part : parts) {
    unroll_surplus_digits(part, addends, frames);
    by_first_result[part.result.offset].push_back(&part);
  }
  std::vector<Window> windows;
  for (const auto& [first_result, together] : by_first_result) {
    bring_together(together, frames);
    const ReducedPatch& first = *together[0];
    Window window{first.frame, first.result, {}, first.addend.terms.empty() ? -1 : first.addend.terms[0].variable};
    for (const ReducedPatch* part : together) window.members.push_back(part->index);
    const std::int64_t width = window.digit < 0 ? 1 : frames[window.frame].digits[window.digit].size;
    if (width * std::ssize(together) != addends) throw Inexpressible{};
    windows.push_back(std::move(window));
  }
  return windows;
}

}  // namespace epifuse
