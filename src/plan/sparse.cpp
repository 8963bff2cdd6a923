#include "plan/sparse.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "ir/types.h"

namespace epifuse {
namespace {

/// The rows of a sparse weight that a tap's columns are.
struct WeightRows {
  const SparseWeight* weight;
  Affine row;
  std::int64_t k;
};

std::optional<WeightRows> find_rows(const Product& product, const Segment& segment, std::size_t tap) {
  const std::optional<Factor>& b = product.stretches[0].b[product.block_at(segment.taps[tap].offset)];
  const std::optional<Affine>& address = segment.b_addresses[0][tap];
  if (!b || !address) return std::nullopt;
  const std::int64_t pitch = product.computed[b->buffer.index].strides[0];
  const std::int64_t k = product.k();
  // A four that K cuts could hold an infinity past the cut, which the zeros there would turn into NaN.
  if (b->strides.end()[-2] != 1 || k % 4 != 0 || k > pitch || address->offset % pitch != 0) return std::nullopt;
  WeightRows rows{&product.sparse.at(b->buffer.index), {address->offset / pitch}, k};
  for (const AffineTerm& term : address->terms) {
    if (term.step % pitch != 0) return std::nullopt;
    rows.row = rows.row + Affine::of(term.variable, term.step / pitch);
  }
  return rows;
}

/// Whether the taps are the even and the odd ones of neighbouring rows.
bool come_in_pairs(const std::vector<WeightRows>& taps, const Segment& segment, const AxisLayout& columns) {
  for (std::size_t i = 0; i < taps.size(); i += 2) {
    if (i + 1 == taps.size() || taps[i].weight != taps[i + 1].weight || taps[i].row + 1 != taps[i + 1].row)
      return false;
    if (coalesce(segment.digits, columns, taps[i].row).stride != 2) return false;
  }
  return true;
}

std::optional<OperandSources> plan_segment(const Product& product, const Segment& segment) {
  std::vector<WeightRows> taps;
  for (std::size_t tap = 0; tap < segment.taps.size(); ++tap) {
    const std::optional<WeightRows> rows = find_rows(product, segment, tap);
    if (!rows) return std::nullopt;
    taps.push_back(*rows);
  }
  const AxisLayout columns = column_layout(segment);
  OperandSources own{{{}}, come_in_pairs(taps, segment, columns)};
  const int lanes = own.is_paired ? 2 : 1;
  for (std::size_t i = 0; i < taps.size(); i += lanes) {
    const auto& [weight, row, k] = taps[i];
    const Factor& values = weight->values;
    const BoxDim run = with_lanes(coalesce(segment.digits, columns, row), lanes);
    if ((run.stride != 1 && run.count > 1) || run.box_divisor % kFragmentSide != 0) return std::nullopt;
    const std::int64_t pitch = values.strides[0];
    own.by_stretch[0].push_back(make_view(segment.digits, values.buffer, values.dtype, row * pitch + values.offset,
                                          {1, k / 2}, {pitch, run.count, run.position, run.box_divisor}));
    own.metadata.push_back({&weight->metadata, row});
  }
  return own;
}

}  // namespace

bool can_multiply_sparse(const Problem& problem, const Cells& cells) {
  const Product& product = problem.product;
  const auto is_sparse = [&](const Factor& factor) {
    return factor.buffer.kind == Buffer::Kind::Workspace && product.sparse.contains(factor.buffer.index);
  };
  const auto has_runs = [&](const Gemm& gemm) {
    return std::ranges::all_of(gemm.segments,
                               [&](const Segment& one) { return plan_segment(product, one).has_value(); });
  };
  const Stretch& stretch = product.stretches[0];
  return !product.sparse.empty() && !product.subtotals[0].is_scaled() && product.k() > 0 && !is_sparse(stretch.a) &&
         std::ranges::all_of(stretch.b, [&](const std::optional<Factor>& b) { return b && is_sparse(*b); }) &&
         std::ranges::all_of(cells.gemms, has_runs);
}

Cells without_unpacking_sweeps(const Product& product, Cells cells) {
  for (const auto& [index, weight] : product.sparse) drop_sweeps_into({Buffer::Kind::Workspace, index}, cells);
  return cells;
}

OperandPlan plan_sparse_b(const Product& product, const Gemm& lowered) {
  OperandPlan plan{.dtype = product.b_type(), .is_sparse = true};
  for (const Segment& segment : lowered.segments) {
    plan.by_segment.push_back(plan_segment(product, segment).value_or(OperandSources{}));
  }
  return plan;
}

}  // namespace epifuse
