// The part of a GEMM kernel that kernels/stretches.cuh reads: where K's stretches lie, and how subtotals are scaled.
#pragma once

#include "emit/geometry_printer.h"

namespace epifuse {

/// Defines `Kernel::Stretches`.
void print_stretches(Code& code, SegmentScope& scope);

/// Defines a segment's `scale`, if the product has a subtotal to scale, and its `column_scales`, if it has block
/// scales.
void print_scalings(Code& code, SegmentScope& scope);

}  // namespace epifuse
