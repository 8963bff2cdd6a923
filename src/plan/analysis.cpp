#include "plan/analysis.h"

#include <algorithm>
#include <tuple>

#include "ir/types.h"
#include "plan/groups.h"
#include "plan/sparse.h"

namespace epifuse {

namespace {

/// With few rows a step is a swizzled row of codes. With more it is shorter, so that several stages of A fit.
int decoded_step_k(const Analysis& dense, const Decoding& decoding) {
  constexpr std::int64_t kFewRows = 32;
  const bool has_few_rows = dense.decoded_rows() <= kFewRows;
  return has_few_rows && decoding.bits_per_weight() <= 4 ? kLongestDecodedStep : kLongestDecodedStep / 2;
}

/// Blocks whose constants give them different recipes are decoded by their cells.
std::optional<Recipe> common_recipe(const std::vector<Decoding>& decodings, DType dtype) {
  const auto form = [](const Recipe& r) {
    return std::tie(r.source, r.value, r.byte_of_pair, r.is_high_first, r.links, r.mask, r.flip, r.is_packed);
  };
  const auto operands = [](const PairFma& f) {
    return std::tuple(f.multiplier.constant, f.multiplier.parameter, f.addend.constant, f.addend.parameter,
                      f.addend.factor);
  };
  std::optional<Recipe> first = find_recipe(decodings[0], dtype);
  for (std::size_t block = 1; first && block < decodings.size(); ++block) {
    const std::optional<Recipe> other = find_recipe(decodings[block], dtype);
    if (!other || form(*other) != form(*first) || !std::ranges::equal(other->fmas, first->fmas, {}, operands, operands))
      return std::nullopt;
  }
  return first;
}

/// The analysis for the main loop that decodes B, if that can take the problem.
std::optional<Analysis> with_decoding(const Analysis& dense, const Cells& cells) {
  const Problem& problem = *dense.problem;
  const Product& product = problem.product;
  if (!dense.skeleton().has_tma || dense.is_sparse() || dense.gemms.empty()) return std::nullopt;
  std::vector<Decoding> decodings = find_decodings(problem);
  if (decodings.empty()) return std::nullopt;
  Analysis analysis = dense;
  analysis.main_loop = &decoding_main_loop();
  analysis.recipe = common_recipe(decodings, product.b_type());
  Cells pruned = cells;
  for (const std::optional<Factor>& b : product.stretches[0].b) {
    if (b) drop_sweeps_into(b->buffer, pruned);
  }
  analysis.pruned_cells = std::make_shared<const Cells>(std::move(pruned));
  analysis.cells = analysis.pruned_cells.get();
  analysis.temporaries = analysis.cells->temporaries;
  analysis.step_k = decoded_step_k(dense, decodings[0]);
  analysis.steps = ceil_div(product.k(), analysis.step_k);
  analysis.stretch_ends = {analysis.steps};
  for (GemmLayout& layout : analysis.gemms) {
    layout.a = plan_a(problem, *layout.lowered, layout.rows, product.a_type(), analysis.temporaries);
    std::optional<OperandPlan> codes = plan_codes(problem, *layout.lowered, layout.columns, decodings);
    if (!codes || !layout.a.is_k_major) return std::nullopt;
    layout.b = std::move(*codes);
  }
  analysis.decodings = std::move(decodings);
  // The layouts go on pointing into its cells.
  analysis.undecoded = std::make_shared<const Analysis>(dense);
  return analysis;
}

}  // namespace

int Analysis::step_bytes(const OperandPlan& operand) const {
  return operand.is_sparse ? kSparseStepBytes : step_k * bytes_of(operand.dtype) / operand.packing;
}

int Analysis::box_k(const OperandPlan& operand) const {
  const int elements = step_k / (operand.is_sparse ? 2 : operand.packing);
  return operand.is_k_major ? std::min(elements, kSwizzleBytes / bytes_of(operand.dtype)) : elements;
}

std::int64_t Analysis::decoded_rows() const {
  std::int64_t rows = 0;
  for (const GemmLayout& layout : gemms) rows = std::max(rows, layout.rows.inner_count);
  return ragged() == Ragged::Rows ? std::min(rows, ceil_div(2 * rows, used_groups(problem->product))) : rows;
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
                   ? plan_sparse_b(product, cells, lowered)
                   : plan_b(problem, lowered, layout.columns, multiplied(product.b_type()), analysis.temporaries);
  }
  if (std::optional<Analysis> decoded = with_decoding(analysis, cells)) return std::move(*decoded);
  return analysis;
}

}  // namespace epifuse
