// The back ends, behind one interface. This is the only place that knows which there are.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/compiler.h"
#include "epifuse/program.h"
#include "runtime/runner.h"

namespace epifuse {

/// Throws an OperandError if the options name a back end that cannot reach the operands' device. The compiler must
/// outlive the runner.
std::unique_ptr<Runner> make_runner(const Compiler& compiler);

/// The labels that `EPIFUSE_CONFIG` may name, the cost model's first choice first.
std::vector<std::string> configurations(const Compiler& compiler, std::string_view arch);
/// What NVRTC and ptxas say of each of the kernels: registers, spills and serialised wgmma.
std::vector<std::string> compiler_logs(const Compiler& compiler, std::string_view arch);
/// Of the hopper or portable kernels, whatever the back end.
Estimate estimate(const Compiler& compiler, std::string_view arch);
std::string explain(const Compiler& compiler, std::string_view arch, ExplainFormat format = ExplainFormat::Text);
/// `inputs` are the call's own, whose numbers may differ from those that the Compiler was made for.
std::string emit(const Compiler& compiler, std::span<const Input> inputs, Target target, std::string_view arch);

}  // namespace epifuse
