// The cost model of GEMM kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/configs.h"

namespace epifuse {

/// A count, for the cost models' arithmetic.
constexpr double real(std::int64_t value) { return static_cast<double>(value); }

/// What the GEMM kernels take on an H100 at its power cap, launches included.
double gemm_nanoseconds(const Analysis& analysis, const Config& config);

/// The offered configurations, fastest first. Beyond a few variants of each
/// tile the rest come last, so that a tuner that tries the first dozen sees several tiles.
std::vector<Config> ranked_configs(const Analysis& analysis);

}  // namespace epifuse
