// The kinds of kernel. `name` is the function's, and its namespace's.
#pragma once

#include <string>
#include <vector>

#include "emit/executable.h"
#include "plan/plan.h"

namespace epifuse {

KernelLaunch print_gemm(const Plan& plan, const GemmPlan& gemm, const std::string& name);
KernelLaunch print_sweeps(const Plan& plan, const std::vector<Sweep>& sweeps, const std::string& name);
/// For ragged rows: lists the tiles that the offsets call for.
KernelLaunch print_tile_list(const Plan& plan, const GemmPlan& gemm, const std::string& name);
KernelLaunch print_repacks(const Plan& plan, const OperandPlan& operand, const std::string& name);

}  // namespace epifuse
