// Reductions of Tile values: those that finish within a tile, and the partials of those that do not.
#pragma once

#include <vector>

#include "lower/cover.h"

namespace epifuse {

/// A patch of a reduction's operand, taken apart.
struct ReducedPatch {
  int frame = 0;
  Affine index;
  /// Which result the elements go to, and which of its addends they are.
  Affine result;
  Affine addend;
};

std::vector<ReducedPatch> take_apart(const Graph& graph, NodeId reduce, const std::vector<Patch>& patches,
                                     Frames& frames);

/// Whether `index` changes with a digit of `axis`.
bool uses_axis(const Frame& frame, const Affine& index, Axis axis);

/// The windows of a reduction, or none if it is better finished, or can only be, after the GEMM.
std::vector<Window> find_windows(const Graph& graph, NodeId reduce, const std::vector<Patch>& patches, bool feeds_back,
                                 Frames& frames);

}  // namespace epifuse
