// What a grouped product adds to its kernels.
#pragma once

#include "emit/parameters.h"
#include "plan/plan.h"

namespace epifuse {

/// The fields that kernels/group_schedulers.cuh and kernels/gather_producer.cuh read by name.
void add_groups(Parameters& parameters, const Plan& plan, const GemmPlan& gemm);

}  // namespace epifuse
