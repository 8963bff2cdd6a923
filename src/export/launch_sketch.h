// The C statements that queue an Executable, in the terms of export/c_support.cpp.
#pragma once

#include <string>

#include "emit/executable.h"
#include "export/sketch.h"
#include "ir/problem.h"

namespace epifuse::aot {

/// The C name of a kernel's record. Kernels that may share a record have the same.
std::string kernel_symbol(const KernelLaunch& launch);

/// Where `buffer` is in the call's array of pointers: every input, every output, and the workspace.
int slot_of(const Buffer& buffer, const Problem& problem);

/// The body of a function of `const efx_call* call` that returns a status.
Sketch sketch_launches(const Problem& problem, const Executable& executable);

}  // namespace epifuse::aot
