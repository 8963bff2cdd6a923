#include "plan/analysis.h"

#include <algorithm>

#include "ir/types.h"
#include "plan/groups.h"
#include "plan/sparse.h"

namespace epifuse {

int Analysis::step_bytes(const OperandPlan& operand) const {
  return operand.is_sparse ? kSparseStepBytes : step_k * bytes_of(operand.dtype);
}

bool Analysis::trims_a(const GemmLayout& layout) const {
  // Each stretch costs one more tensor map among the kernel's parameters.
  constexpr std::size_t kMostStretches = 4;
  return skeleton().has_tma && layout.a.is_k_major && ragged() == Ragged::None && stretch_ends.size() <= kMostStretches;
}

Analysis analyse(const Problem& problem, const Cells& cells, const GpuFacts& gpu, const Options& options) {
  const Product& product = problem.product;
  Analysis analysis{&problem, &cells, gpu};
  analysis.sms = options.max_sms > 0 ? std::min(options.max_sms, gpu.sms) : gpu.sms;
  Options allowed = options;
  allowed.fast_accum = options.fast_accum || product.fast_accum;
  analysis.main_loop = &choose_main_loop(product, gpu, allowed, can_multiply_sparse(problem, cells));
  analysis.is_tf32 = product.a_type() == DType::Float32 && options.tf32;
  if (analysis.main_loop->gathers_rows) {
    analysis.pruned_cells = std::make_shared<const Cells>(without_gathering_sweep(product, cells));
    analysis.cells = analysis.pruned_cells.get();
  }
  if (analysis.is_sparse()) {
    analysis.pruned_cells = std::make_shared<const Cells>(without_unpacking_sweeps(product, cells));
    analysis.cells = analysis.pruned_cells.get();
  }
  analysis.temporaries = analysis.cells->temporaries;

  const auto multiplied = [&](DType dtype) { return multiplied_type(*analysis.main_loop, dtype); };
  const bool has_tma = analysis.skeleton().has_tma;
  analysis.step_k = analysis.main_loop->step_bytes / bytes_of(multiplied(product.a_type()));
  for (const Stretch& stretch : product.stretches) {
    analysis.steps += ceil_div(multiplied_k(stretch.k()), analysis.step_k);
    analysis.stretch_ends.push_back(analysis.steps);
  }
  if (product.ragged == Ragged::K) analysis.steps = mean_steps_of_a_group(product, analysis.step_k);
  for (const Gemm& lowered : analysis.cells->gemms) {
    GemmLayout& layout = analysis.gemms.emplace_back(GemmLayout{&lowered, row_layout(lowered)});
    layout.rows.is_ragged = product.ragged == Ragged::Rows;
    for (const Segment& segment : lowered.segments) {
      layout.columns.push_back(column_layout(segment));
      layout.traffic.push_back(analyse_traffic(problem, segment, layout.rows, layout.columns.back(), has_tma));
      double cells = 1;
      for (const Digit& digit : segment.digits) cells *= static_cast<double>(digit.size);
      layout.epilogue_bytes += cells * layout.traffic.back().bytes;
    }
    layout.a = plan_a(problem, lowered, layout.rows, multiplied(product.a_type()), analysis.temporaries);
    layout.b = analysis.is_sparse()
                   ? plan_sparse_b(product, lowered)
                   : plan_b(problem, lowered, layout.columns, multiplied(product.b_type()), analysis.temporaries);
  }
  return analysis;
}

}  // namespace epifuse
