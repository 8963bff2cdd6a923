// The choice of a GPU to plan for, and of a configuration where no timing is needed.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "compiler/compiler.h"

namespace epifuse {

/// The GPU to plan for: `arch`'s best-known card or, if `arch` is empty, GPU `index`, or else an sm_90a.
GpuFacts facts_for(std::string_view arch, int index = 0);

/// The label that `EPIFUSE_CONFIG` forces or, with `tune`, that of a tuning record. Empty stands for the cost model's
/// choice, and nothing for a problem that is still to be tuned.
std::optional<std::string> settled_label(const Compiler& compiler, const GpuFacts& gpu);

}  // namespace epifuse
