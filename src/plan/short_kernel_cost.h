// The cost model of the kernels around a GEMM: sweeps and repacks. Launches are included.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace epifuse {

double sweep_nanoseconds(const Plan& plan, const std::vector<Sweep>& sweeps);
double repack_nanoseconds(const Analysis& analysis, const OperandPlan& operand);

}  // namespace epifuse
