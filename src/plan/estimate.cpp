#include "plan/estimate.h"

#include <set>

#include "ir/types.h"
#include "plan/cost.h"
#include "plan/short_kernel_cost.h"

namespace epifuse {
namespace {

constexpr double kMicrosecondsInANanosecond = 1e-3;
/// For ragged rows: a launch, and a few rounds of loads.
constexpr double kTileListMicroseconds = 3;

OperandPlan read_in_place(const OperandPlan& like) {
  return {.dtype = like.dtype, .by_segment = {{.by_stretch = {{BoxView{}}}}}, .is_sparse = like.is_sparse};
}

/// The fastest kernel for as many rows and columns as `layout` multiplies, if it did nothing but store them.
double bare_nanoseconds(const Analysis& analysis, const GemmLayout& layout) {
  std::int64_t columns = 0;
  for (std::size_t i = 0; i < layout.columns.size(); ++i) {
    columns +=
        layout.columns[i].outer_count * layout.columns[i].inner_count * std::ssize(layout.lowered->segments[i].taps);
  }
  const Gemm lowered{.segments = {{.taps = {Affine{}}}}, .has_b_for_each_batch = layout.lowered->has_b_for_each_batch};
  const DType stored = bytes_of(layout.a.dtype) > 2 ? DType::Float32 : DType::BFloat16;
  const Transfer store{
      .is_store = true, .lanes = {0}, .view = {.dtype = stored}, .by_tma = analysis.skeleton().has_tma};
  const auto cells = static_cast<double>(layout.rows.outer_count * layout.rows.inner_count * columns);
  Analysis bare = analysis;
  bare.gemms = {{.lowered = &lowered,
                 .rows = layout.rows,
                 .a = read_in_place(layout.a),
                 .b = read_in_place(layout.b),
                 .columns = {{.inner_count = columns}},
                 .traffic = {{.transfers = {store}, .cost = 1, .bytes = bytes_of(stored), .registers = 4}},
                 .epilogue_bytes = cells * bytes_of(stored)}};
  return gemm_nanoseconds(bare, ranked_configs(bare).front());
}

void count_slow_stores(const Segment& segment, const Staging& staging, Estimate& estimate) {
  std::set<int> staged;
  for (const PlacedBox& box : staging.boxes) {
    if (box.transfer->is_store) staged.insert(box.transfer->lanes.begin(), box.transfer->lanes.end());
  }
  std::int64_t cells = 1;
  for (const Digit& digit : segment.digits) cells *= digit.size;
  for (int index = 0; index < std::ssize(segment.body.stores); ++index) {
    const Store& store = segment.body.stores[index];
    if (store.per_window) continue;
    if (store.buffer.kind == Buffer::Kind::Workspace) {
      estimate.temporary_bytes += cells * bytes_of(store.dtype);
    } else if (!staged.contains(index)) {
      estimate.scattered_bytes += cells * bytes_of(store.dtype);
    }
  }
}

}  // namespace

Estimate estimate_plan(const Plan& plan) {
  const Analysis& analysis = *plan.analysis;
  Estimate total{.sms = analysis.sms};
  for (const auto* kernels : {&analysis.cells->before, &analysis.cells->after}) {
    for (const std::vector<Sweep>& sweeps : *kernels) {
      ++total.kernels;
      total.sweep_microseconds += kMicrosecondsInANanosecond * sweep_nanoseconds(plan, sweeps);
    }
  }
  for (const GemmPlan& gemm : plan.gemms) {
    const GemmLayout& layout = *gemm.layout;
    for (const OperandPlan* operand : {&layout.a, &layout.b}) {
      if (operand->repacks.empty()) continue;
      ++total.kernels;
      total.repack_microseconds += kMicrosecondsInANanosecond * repack_nanoseconds(analysis, *operand);
    }
    if (layout.rows.is_ragged) {
      ++total.kernels;
      total.sweep_microseconds += kTileListMicroseconds;
    }
    ++total.kernels;
    const Analysis& dense = analysis.decodes() ? *analysis.undecoded : analysis;
    total.product_microseconds +=
        kMicrosecondsInANanosecond * bare_nanoseconds(dense, dense.gemms[&layout - analysis.gemms.data()]);
    total.tiles += layout.rows.outer_count * gemm.schedule.row_tiles * gemm.schedule.column_tiles;
    for (std::size_t i = 0; i < gemm.staging.segments.size(); ++i)
      count_slow_stores(layout.lowered->segments[i], gemm.staging.segments[i], total);
  }
  total.microseconds = kMicrosecondsInANanosecond * gemm_nanoseconds(analysis, plan.config) +
                       total.repack_microseconds + total.sweep_microseconds;
  return total;
}

}  // namespace epifuse
