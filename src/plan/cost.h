// The cost model of GEMM kernels.
#pragma once

#include <vector>

#include "plan/configs.h"

namespace epifuse {

/// What the GEMM kernels take on an H100 at its power cap, launches included.
double gemm_nanoseconds(const Analysis& analysis, const Config& config);

/// The offered configurations, fastest first. Beyond a few variants of each
/// tile the rest come last, so that a tuner that tries the first dozen sees several tiles.
std::vector<Config> ranked_configs(const Analysis& analysis);

}  // namespace epifuse
