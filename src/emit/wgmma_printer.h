// Prints a kernel's one wgmma instruction, as the macro that kernels/ptx.cuh wraps.
#pragma once

#include <string>
#include <string_view>

#include "plan/plan.h"

namespace epifuse {

/// The instruction's N: columns of the product, or its rows if the main loop swaps its operands.
int wgmma_columns(const Plan& plan);

/// The device type that an operand is multiplied in.
std::string_view operand_type(const Analysis& analysis, const OperandPlan& operand);

std::string wgmma_macro(const Plan& plan, const GemmLayout& layout);

}  // namespace epifuse
