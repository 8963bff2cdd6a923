// The small kernels that follow the GEMM, for what visitors cannot do: the work after a reduction, and a sum over
// everything with no atomics.
#pragma once

#include <string>

#include "emit/cutlass/routes.h"
#include "emit/cutlass/spelling.h"

namespace epifuse::evt {

/// A kernel for each of `routes.finished`, and `finish(args, scratch, stream)`, which launches them all.
std::string print_finish(const Epilogue& epilogue, const Routes& routes, Functors& functors);

}  // namespace epifuse::evt
