#pragma once

#include <string>

#include "plan/plan.h"

namespace epifuse {

/// The kernels, the shared-memory plan, and the bytes moved against those of separate ops.
std::string explain_plan(const Plan& plan);

}  // namespace epifuse
