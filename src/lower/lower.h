// Graph to Cells.
//
// A forward walk (cover.h) finds which thread holds each element that depends on the product, and a backward walk
// (cell_builder.h) from each store writes down that thread's work. Either may refine the frames and start both again.
// What digits cannot express is evicted from the tiles: its operands go to the workspace, and a sweep computes it.
#pragma once

#include "ir/problem.h"
#include "lower/cells.h"

namespace epifuse {

/// Throws a ProgramError if the program cannot run as one GEMM pass.
Cells lower(const Problem& problem);

}  // namespace epifuse
