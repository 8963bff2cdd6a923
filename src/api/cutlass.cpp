#include "api/cutlass.h"

#include <fmt/format.h>

#include "plan/gpu.h"
#include "runtime/environment.h"

namespace epifuse {

evt::Kernel make_cutlass_kernel(const Problem& problem, const Options& options, std::string_view arch,
                                std::string_view choices) {
  if (!arch.empty() && typical_gpu(arch).capability != 90) {
    throw Error(fmt::format("CUTLASS kernels are for sm_90a, not {}", arch));
  }
  const std::string all_choices = fmt::format("{},{}", environment("EPIFUSE_CUTLASS"), choices);
  return {problem, problem.input_names, evt::make_config(all_choices, problem.product.a_type(), options)};
}

}  // namespace epifuse
