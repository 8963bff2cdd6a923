// The text around a kernel's body.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "emit/code.h"
#include "emit/executable.h"
#include "emit/parameters.h"

namespace epifuse {

/// Sets the launch's source: `preamble` with its includes inlined, `declarations`, and a kernel that runs `body`.
void assemble(KernelLaunch& launch, const std::string& preamble, const Code& declarations,
              const std::string& attributes, const Code& body);

/// Opens the part of a kernel that the next `blocks` of its blocks run, in which `block` counts from 0.
void open_job(Code& code, Parameters& parameters, KernelLaunch& launch, const std::string& prefix, std::int64_t blocks);

/// Assembles a kernel that consists of such parts, which call what `header` defines.
void assemble_jobs(KernelLaunch& launch, const Parameters& parameters, std::string_view header, const Code& jobs);

}  // namespace epifuse
