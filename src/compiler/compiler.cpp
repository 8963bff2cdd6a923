#include "compiler/compiler.h"

#include <fmt/format.h>

#include <algorithm>

#include "emit/explain.h"
#include "emit/kernel_printers.h"
#include "epifuse/error.h"
#include "ir/types.h"
#include "lower/in_place.h"
#include "lower/lower.h"
#include "plan/cost.h"

namespace epifuse {
namespace {

Config find_config(const Analysis& analysis, const std::string& label) {
  if (label.empty()) return ranked_configs(analysis).front();
  for (const Config& config : offered_configs(analysis)) {
    if (label_of(analysis, config) == label) return config;
  }
  throw Error(fmt::format("no configuration named '{}' can run this problem", label));
}

/// Each row of tiles decodes narrow weights anew. With many rows it may be faster to do so once, into the workspace.
Analysis analyse_routes(const Problem& problem, const Cells& cells, const GpuFacts& gpu, const Options& options) {
  constexpr std::int64_t kTallestTile = 256;
  Analysis analysis = analyse(problem, cells, gpu, options);
  if (!analysis.decodes() || element_count(problem.product.rows) <= kTallestTile) return analysis;
  const auto time = [](const Analysis& route) {
    return estimate_plan(make_plan(route, find_config(route, ""))).microseconds;
  };
  // Decoding takes energy that the cost model does not count, and so time once the GPU is at its power cap.
  constexpr double kAtThePowerCap = 1.08;
  if (time(*analysis.undecoded) < kAtThePowerCap * time(analysis)) return *analysis.undecoded;
  return analysis;
}

Executable print_kernels(const Plan& plan) {
  Executable executable{label_of(*plan.analysis, plan.config), {}, plan.workspace_bytes};
  std::vector<KernelLaunch>& launches = executable.launches;
  std::map<std::string_view, int> counts;
  const auto name = [&](std::string_view kind) {
    const int number = counts[kind]++;
    return fmt::format("epifuse_{}{}", kind, number == 0 ? "" : std::to_string(number));
  };
  for (const auto& sweeps : plan.analysis->cells->before)
    launches.push_back(print_sweeps(plan, sweeps, name("prepare")));
  for (const GemmPlan& gemm : plan.gemms) {
    for (const OperandPlan* operand : {&gemm.layout->a, &gemm.layout->b}) {
      if (!operand->repacks.empty()) launches.push_back(print_repacks(plan, *operand, name("repack")));
    }
    if (gemm.layout->rows.is_ragged) launches.push_back(print_tile_list(plan, gemm, name("tiles")));
    launches.push_back(print_gemm(plan, gemm, name("gemm")));
  }
  for (const auto& sweeps : plan.analysis->cells->after) launches.push_back(print_sweeps(plan, sweeps, name("finish")));
  return executable;
}

}  // namespace

Compiler::Compiler(Problem problem, const Options& options)
    : problem_(std::make_shared<const Problem>(std::move(problem))),
      cells_(std::make_shared<const Cells>(lower(*problem_))),
      options_(options) {}

bool Compiler::can_run_in_place(int input, int output) const {
  return epifuse::can_run_in_place(problem_->product, *cells_, input, output);
}

std::vector<std::string> Compiler::configurations(const GpuFacts& gpu) const {
  const Analysis analysis = analyse_routes(*problem_, *cells_, gpu, options_);
  std::vector<std::string> labels;
  for (const Config& config : ranked_configs(analysis)) labels.push_back(label_of(analysis, config));
  return labels;
}

Executable Compiler::build(const GpuFacts& gpu, const std::string& label) const {
  const Analysis analysis = analyse_routes(*problem_, *cells_, gpu, options_);
  return print_kernels(make_plan(analysis, find_config(analysis, label)));
}

std::string Compiler::explain(const GpuFacts& gpu, const std::string& label, ExplainFormat format) const {
  const Analysis analysis = analyse_routes(*problem_, *cells_, gpu, options_);
  return explain_plan(make_plan(analysis, find_config(analysis, label)), format);
}

Estimate Compiler::estimate(const GpuFacts& gpu, const std::string& label) const {
  const Analysis analysis = analyse_routes(*problem_, *cells_, gpu, options_);
  return estimate_plan(make_plan(analysis, find_config(analysis, label)));
}

}  // namespace epifuse
