// Prints a class for each kind of segment in a GEMM, and the function that picks a tile's.
#pragma once

#include "emit/parameters.h"
#include "plan/plan.h"

namespace epifuse {

/// Segments whose code would be the same, as Q's and K's often is, share one class and so are compiled once. Returns
/// the classes' declarations, which belong in `Kernel`.
Code print_segments(Code& code, const Plan& plan, const GemmPlan& gemm, Parameters& parameters);

}  // namespace epifuse
