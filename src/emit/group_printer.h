// What a grouped product adds to its kernels.
#pragma once

#include "emit/geometry_printer.h"

namespace epifuse {

/// The fields that kernels/group_schedulers.cuh reads by name.
void add_groups(Parameters& parameters, const Plan& plan, const GemmPlan& gemm);

/// In place of A's boxes: `source_row(p, row)` and the table, for kernels/gather_producer.cuh.
void print_gathered_rows(Code& code, SegmentScope& scope);

}  // namespace epifuse
