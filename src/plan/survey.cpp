#include "plan/survey.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/types.h"

namespace epifuse {
namespace {

bool is_fp8(DType dtype) { return dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2; }

MainLoop choose_main_loop(DType dtype, const GpuFacts& gpu, const Options& options) {
  if (options.backend == Backend::Hopper && gpu.capability != 90) {
    throw DeviceError(
        fmt::format("the hopper back end needs an sm_90a GPU, and this is {}: use backend \"auto\"", gpu.arch()));
  }
  const bool needs_fma = dtype == DType::Float32 && !options.tf32;
  if (gpu.capability != 90 || options.backend == Backend::Portable || needs_fma) return MainLoop::Portable;
  return is_fp8(dtype) && !options.fast_accum ? MainLoop::PromotedWgmma : MainLoop::Wgmma;
}

}  // namespace

Survey make_survey(const Problem& problem, const Cells& cells, const GpuFacts& gpu, const Options& options) {
  const Product& product = problem.product;
  Survey survey{&problem, &cells, gpu};
  survey.multiprocessors = options.max_sms > 0 ? std::min(options.max_sms, gpu.multiprocessors) : gpu.multiprocessors;
  survey.main_loop = choose_main_loop(product.a.dtype, gpu, options);
  survey.is_tf32 = product.a.dtype == DType::Float32 && options.tf32;
  survey.temporaries = cells.temporaries;

  // sm_80 has no fp8 product, and float16 holds both kinds exactly.
  const auto multiplied = [&](DType dtype) { return is_fp8(dtype) && !survey.is_hopper() ? DType::Float16 : dtype; };
  survey.steps = ceil_div(multiplied_k(product) * bytes_of(multiplied(product.a.dtype)), kStepBytes);
  for (const Pass& pass : cells.passes) {
    PassSurvey& own = survey.passes.emplace_back(PassSurvey{&pass, row_layout(pass)});
    for (const Segment& segment : pass.segments) {
      own.columns.push_back(column_layout(segment));
      own.traffic.push_back(survey_traffic(problem, segment, own.rows, own.columns.back(), survey.is_hopper()));
      double cells = 1;
      for (const Digit& digit : segment.digits) cells *= static_cast<double>(digit.size);
      own.epilogue_bytes += cells * own.traffic.back().bytes;
    }
    own.a = plan_a(problem, pass, own.rows, multiplied(product.a.dtype), survey.is_hopper(), survey.temporaries);
    own.b = plan_b(problem, pass, own.columns, multiplied(product.b.dtype), survey.temporaries);
  }
  return survey;
}

}  // namespace epifuse
