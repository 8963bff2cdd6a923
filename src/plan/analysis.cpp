#include "plan/analysis.h"

#include <fmt/format.h>

#include <algorithm>

#include "epifuse/error.h"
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

Analysis analyse(const Problem& problem, const Cells& cells, const GpuFacts& gpu, const Options& options) {
  const Product& product = problem.product;
  Analysis analysis{&problem, &cells, gpu};
  analysis.sms = options.max_sms > 0 ? std::min(options.max_sms, gpu.sms) : gpu.sms;
  analysis.main_loop = choose_main_loop(product.a.dtype, gpu, options);
  analysis.is_tf32 = product.a.dtype == DType::Float32 && options.tf32;
  analysis.temporaries = cells.temporaries;

  // sm_80 has no fp8 product, and float16 holds both kinds exactly.
  const auto multiplied = [&](DType dtype) { return is_fp8(dtype) && !analysis.is_hopper() ? DType::Float16 : dtype; };
  analysis.steps = ceil_div(multiplied_k(product) * bytes_of(multiplied(product.a.dtype)), kStepBytes);
  for (const Gemm& lowered : cells.gemms) {
    GemmLayout& layout = analysis.gemms.emplace_back(GemmLayout{&lowered, row_layout(lowered)});
    for (const Segment& segment : lowered.segments) {
      layout.columns.push_back(column_layout(segment));
      layout.traffic.push_back(
          analyse_traffic(problem, segment, layout.rows, layout.columns.back(), analysis.is_hopper()));
      double cells = 1;
      for (const Digit& digit : segment.digits) cells *= static_cast<double>(digit.size);
      layout.epilogue_bytes += cells * layout.traffic.back().bytes;
    }
    layout.a =
        plan_a(problem, lowered, layout.rows, multiplied(product.a.dtype), analysis.is_hopper(), analysis.temporaries);
    layout.b = plan_b(problem, lowered, layout.columns, multiplied(product.b.dtype), analysis.temporaries);
  }
  return analysis;
}

}  // namespace epifuse
