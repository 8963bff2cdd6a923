// Prints where the main loop finds a sparse B's metadata.
#pragma once

#include "emit/geometry_printer.h"

namespace epifuse {

/// `struct Metadata`, which has a box for each of the segment's own. Nothing for a dense B.
void print_metadata_boxes(Code& code, SegmentScope& scope);

}  // namespace epifuse
