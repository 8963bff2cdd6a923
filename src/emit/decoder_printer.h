// Prints what kernels/decoding_multiplier.cuh needs to know of a program's narrow weights.
#pragma once

#include "emit/geometry_printer.h"

namespace epifuse {

/// `struct Kernel::Decoder`.
void print_decoder(Code& code, const Plan& plan, Parameters& parameters);

/// A segment's `locate_feature(p, tile, column)`, for any column of the tile. Past an edge it gives some real feature.
void print_features(Code& code, SegmentScope& scope);

}  // namespace epifuse
