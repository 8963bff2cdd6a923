// What a grouped product adds to its kernels.
#pragma once

#include "emit/geometry_printer.h"

namespace epifuse {

/// The fields that kernels/group_schedulers.cuh and the producers that gather read by name.
void add_groups(Parameters& parameters, const Plan& plan, const GemmPlan& gemm);

/// If some of the segment's vectors are group loads, declares `picks_alike`: whether each row of this warp picks what
/// `row` does. Says whether it did.
bool print_pick_check(Code& code, SegmentScope& scope);

}  // namespace epifuse
