// How a tile meets the scales of a block-scaled product.
#pragma once

#include "plan/configs.h"

namespace epifuse {

/// A run is neighbouring columns of a tile that have the same scales, wherever the tile lies. This is their number: a
/// power of two from 8 on, or 1.
int columns_in_a_run(const Analysis& analysis, const TileShape& tile);

/// What a stage holds of scales, after its A and its B: one for each row, and one for each run.
int stage_scale_bytes(const Analysis& analysis, const TileShape& tile);

}  // namespace epifuse
