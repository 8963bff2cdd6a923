// The one way to compile: from memory, else from the disk, else with NVRTC.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "emit/executable.h"
#include "runtime/nvrtc.h"

namespace epifuse {

/// The code of `kernel.source`, which lives as long as the process. Threads that want the same code compile it once.
const CompiledCode& compile_kernel(const KernelLaunch& kernel, std::string_view arch,
                                   CodeFormat format = CodeFormat::Cubin);

/// Compiles the cubins of all their kernels in parallel, so that `compile_kernel` finds them. It leaves errors to that.
void precompile(std::span<const Executable> executables, std::string_view arch);

/// How often this process has run NVRTC.
std::int64_t compile_count();

/// The bytes of spill stores that a compiler's log reports.
std::int64_t spilled_bytes(std::string_view log);

}  // namespace epifuse
