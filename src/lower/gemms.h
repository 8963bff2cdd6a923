// Gathers segments into kernels.
#pragma once

#include <vector>

#include "lower/frames.h"

namespace epifuse {

/// The first of a frame's row digits that can run down a tile: from there on they share each B, and walk each A evenly.
int first_tileable_digit(const Product& product, const Frame& frame);

/// Merges frames whose segments would else multiply the same columns twice, or store between each other's elements.
/// `segments` has one for each frame. Throws Restart if it merges.
void merge_related(Frames& frames, const std::vector<Segment>& segments);

/// Drops the segments that store nothing.
std::vector<Gemm> make_gemms(const Product& product, const Frames& frames, std::vector<Segment> segments);

}  // namespace epifuse
