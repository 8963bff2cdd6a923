// Shrinks a reduction that the tiles cannot finish to a few partials for each result.
#pragma once

#include <vector>

#include "lower/windows.h"

namespace epifuse {

/// One Partial for each of `patches`, all but their buffers and values filled in. None if a warp could reduce neither
/// its rows nor its columns, or if the results would not all get the same number of slots.
std::vector<Partial> find_partials(const Problem& problem, NodeId reduce, const std::vector<ReducedPatch>& patches,
                                   const Frames& frames);

}  // namespace epifuse
