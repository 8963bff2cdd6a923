// The back ends, behind one interface. This is the only place that knows which there are.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "emit/compiler.h"
#include "epifuse/program.h"
#include "ir/problem.h"

namespace epifuse {

/// One program at one set of layouts: all that a back end is made from. It outlives the back end.
struct Job {
  std::shared_ptr<const Problem> problem;
  Options options;
  /// The names of the problem's inputs.
  std::vector<std::string> parameters;
  Compiler compiler{problem};
};

/// Runs the calls that have a Job's layouts, from any number of threads at once.
class Runner {
 public:
  virtual ~Runner() = default;

  /// The arguments are complete and checked, `outputs` has every output, and `numbers` is the graph's, evaluated.
  virtual void run(const Arguments& arguments, std::span<const Tensor> outputs, std::span<const Number> numbers,
                   Allocator& allocator, void* stream) const = 0;
};

/// Throws an OperandError if the options name a back end that cannot reach the operands' device.
std::unique_ptr<Runner> make_runner(const Job& job);

/// The labels that `EPIFUSE_CONFIG` may name, the cost model's first choice first.
std::vector<std::string> configurations(const Job& job, std::string_view arch);
/// What NVRTC and ptxas say of each of the job's kernels: registers, spills and serialised wgmma.
std::vector<std::string> compiler_logs(const Job& job, std::string_view arch);
std::string explain(const Job& job, std::string_view arch);
/// `inputs` are the call's own, whose numbers may differ from those that the Job was made for.
std::string emit(const Job& job, std::span<const Input> inputs, Target target, std::string_view arch);

}  // namespace epifuse
