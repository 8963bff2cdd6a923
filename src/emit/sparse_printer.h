// Prints where the main loop finds a sparse B's metadata.
#pragma once

#include "emit/geometry_printer.h"

namespace epifuse {

/// For the kernel's class: how the metadata lies in a stage. Nothing for a dense B.
void print_metadata_constants(Code& code, const GemmPlan& gemm);

/// `struct Metadata`, with the boxes that cover the segment's columns. Nothing for a dense B.
void print_metadata_boxes(Code& code, SegmentScope& scope);

}  // namespace epifuse
