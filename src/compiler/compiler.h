// The pipeline from a Problem to kernels: lower, analyse, choose a configuration, plan and print.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "emit/executable.h"
#include "emit/explain.h"
#include "epifuse/options.h"
#include "ir/problem.h"
#include "plan/estimate.h"
#include "plan/gpu.h"

namespace epifuse {

struct Cells;

/// One program at one set of layouts, with its options. Copies share all that is large.
class Compiler {
 public:
  /// Lowers the problem. Throws a ProgramError if it cannot run as one GEMM pass, whatever the back end.
  Compiler(Problem problem, const Options& options);

  [[nodiscard]] const Problem& problem() const { return *problem_; }
  [[nodiscard]] const Options& options() const { return options_; }

  /// Whether `input`, if it shares `output`'s memory, is read only where, and before, the same thread writes.
  [[nodiscard]] bool can_run_in_place(int input, int output) const;

  /// The labels of every configuration that can run, the fastest first by the cost model. Never empty.
  [[nodiscard]] std::vector<std::string> configurations(const GpuFacts& gpu) const;

  /// `label` is one of `configurations`, or empty for the first.
  [[nodiscard]] Executable build(const GpuFacts& gpu, const std::string& label = {}) const;
  [[nodiscard]] std::string explain(const GpuFacts& gpu, const std::string& label = {},
                                    ExplainFormat format = ExplainFormat::Text) const;
  [[nodiscard]] Estimate estimate(const GpuFacts& gpu, const std::string& label = {}) const;

 private:
  std::shared_ptr<const Problem> problem_;
  std::shared_ptr<const Cells> cells_;
  Options options_;
};

}  // namespace epifuse
