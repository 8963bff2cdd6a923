#include "api/cutlass.h"

#include <fmt/format.h>

#include "plan/gpu.h"
#include "runtime/environment.h"

namespace epifuse {

evt::Kernel make_cutlass_kernel(const Problem& problem, std::span<const std::string> parameters, const Options& options,
                                std::string_view arch, std::string_view choices) {
  if (!arch.empty() && typical_gpu(arch).capability != 90) {
    throw Error(fmt::format("CUTLASS kernels are for sm_90a, not {}", arch));
  }
  const std::string all_choices = fmt::format("{},{}", environment("EPIFUSE_CUTLASS"), choices);
  return {problem, parameters, evt::make_config(all_choices, problem.product.a.dtype, options)};
}

}  // namespace epifuse
