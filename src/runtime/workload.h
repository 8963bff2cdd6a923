// A problem on one kind of GPU, and the choice of its configuration where no timing is needed.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "emit/compiler.h"

namespace epifuse {

struct Workload {
  Compiler compiler;
  Options options;
  GpuFacts gpu;

  [[nodiscard]] std::vector<std::string> configurations() const { return compiler.configurations(gpu, options); }
  [[nodiscard]] Executable build(const std::string& label) const { return compiler.build(gpu, options, label); }
};

/// The GPU to plan for: `arch`'s best-known card or, if `arch` is empty, GPU `index`, or else an sm_90a.
GpuFacts facts_for(std::string_view arch, int index = 0);

/// The label that `EPIFUSE_CONFIG` forces or, with `tune`, that of a tuning record. Empty stands for the cost model's
/// choice, and nothing for a workload that is still to be tuned.
std::optional<std::string> settled_label(const Workload& workload);

}  // namespace epifuse
