// The cost model.
#pragma once

#include <vector>

#include "plan/configs.h"

namespace epifuse {

/// For an H100 at its power cap. On other cards only the order means anything.
double estimate_microseconds(const Survey& survey, const Config& config);

/// The offered configurations, fastest first.
std::vector<Config> ranked_configs(const Survey& survey);

}  // namespace epifuse
