#include "runtime/choice.h"

#include <fmt/format.h>

#include <algorithm>

#include "epifuse/error.h"
#include "runtime/device.h"
#include "runtime/environment.h"
#include "runtime/nvrtc.h"
#include "runtime/tuning_record.h"

namespace epifuse {
namespace {

bool contains(const std::vector<std::string>& labels, const std::string& label) {
  return std::find(labels.begin(), labels.end(), label) != labels.end();
}

std::string forced_label(const std::vector<std::string>& offered, const std::string& wanted) {
  if (contains(offered, wanted)) return wanted;
  if (const auto rank = parse_count(wanted); rank && *rank < offered.size()) return offered[*rank];
  throw Error(fmt::format("EPIFUSE_CONFIG is '{}', but must be a rank from 0 to {} or one of these labels:\n  {}",
                          wanted, offered.size() - 1, fmt::join(offered, "\n  ")));
}

}  // namespace

GpuFacts facts_for(std::string_view arch, int index) {
  if (!arch.empty()) {
    if (!listed_gpu(arch)) nvrtc::library_path(arch);  // which throws if NVRTC does not know it either
    return typical_gpu(arch);
  }
  const std::optional<GpuFacts> present = gpu_if_present(index);
  return present ? *present : typical_gpu("sm_90a");
}

std::optional<std::string> settled_label(const Compiler& compiler, const GpuFacts& gpu) {
  if (const std::string wanted = environment("EPIFUSE_CONFIG"); !wanted.empty()) {
    return forced_label(compiler.configurations(gpu), wanted);
  }
  if (!compiler.options().tune) return "";
  std::optional<std::string> recorded = read_tuning_record(compiler, gpu);
  if (recorded && !contains(compiler.configurations(gpu), *recorded)) return "";
  return recorded;
}

}  // namespace epifuse
