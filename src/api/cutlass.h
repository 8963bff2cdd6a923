// The CUTLASS kernel of a problem, as the back end and the command line both choose it.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "emit/cutlass/kernel.h"

namespace epifuse {

/// `choices` are as for `evt::make_config`, and override those in `EPIFUSE_CUTLASS`. `arch` may be empty.
evt::Kernel make_cutlass_kernel(const Problem& problem, const Options& options, std::string_view arch = {},
                                std::string_view choices = {});

}  // namespace epifuse
