#pragma once

#include "emit/geometry_printer.h"

namespace epifuse {

/// Prints a segment's `run`, which takes one tile through the main loop and the epilogue.
///
/// It walks the tile in spans (a window, or else a chunk), each span in atoms, each atom in chunks, and each chunk in
/// fragments. Window reductions get a walk of their own over the span first, in which the cells are computed as far as
/// they need; so only accumulators stay in registers between walks.
void print_epilogue(Code& code, SegmentScope& scope);

}  // namespace epifuse
