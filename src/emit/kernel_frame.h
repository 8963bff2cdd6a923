// The text around a kernel's body.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "emit/code.h"
#include "emit/executable.h"
#include "emit/parameters.h"
#include "plan/analysis.h"

namespace epifuse {

/// Sets the launch's source: `preamble` with its includes inlined, `declarations`, and a kernel that runs `body`.
void assemble(KernelLaunch& launch, const std::string& preamble, const Code& declarations,
              const std::string& attributes, const Code& body);

/// The start of a kernel's body, which returns there if `_only_if` is false.
Code begin_body(const Problem& problem, Parameters& parameters);

/// Opens a job: the code that the next `blocks` of a kernel's blocks run, in which `block` counts from 0.
void open_job(Code& code, Parameters& parameters, KernelLaunch& launch, const std::string& prefix, std::int64_t blocks);

/// Assembles a kernel that consists of such jobs, which call what `header` defines. If SMs are to stay free, it gets no
/// more blocks than there are others, and each takes several of the jobs' in turn. With `blocks_per_sm`, ptxas may use
/// the registers that so many blocks leave.
void assemble_jobs(KernelLaunch& launch, const Analysis& analysis, Parameters& parameters, std::string_view header,
                   const Code& jobs, int blocks_per_sm = 0);

}  // namespace epifuse
