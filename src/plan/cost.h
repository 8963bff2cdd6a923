// The cost model.
#pragma once

#include <vector>

#include "plan/configs.h"

namespace epifuse {

/// The offered configurations, fastest first as estimated for an H100 at its power cap. Beyond a few variants of each
/// tile the rest come last, so that a tuner that tries the first dozen sees several tiles.
std::vector<Config> ranked_configs(const Analysis& analysis);

}  // namespace epifuse
