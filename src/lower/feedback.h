#pragma once

#include <vector>

#include "lower/cover.h"

namespace epifuse {

/// Refuses a program whose elements need a reduction that only the end of the GEMM completes.
void refuse_wide_feedback(const Graph& graph, const std::vector<Placement>& placements);

}  // namespace epifuse
