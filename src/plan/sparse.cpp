#include "plan/sparse.h"

#include <algorithm>
#include <numeric>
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
    own.metadata.push_back({weight, row});
  }
  return own;
}

/// The most rows of a box of stepped metadata that stays inside a tile wherever a run of columns starts, or 0 if some
/// weight's cannot be read in place.
int stepped_box_rows(const Product& product, const Cells& cells) {
  const std::optional<MetadataTiles> first = metadata_tiles(product.sparse.begin()->second);
  for (const auto& [index, weight] : product.sparse) {
    const std::optional<MetadataTiles> own = metadata_tiles(weight);
    if (!first || !own || own->row_steps != first->row_steps || own->four_steps != first->four_steps) return 0;
  }
  std::int64_t rows = kMetadataTileRows;
  for (const Gemm& gemm : cells.gemms) {
    for (const Segment& segment : gemm.segments) {
      const OperandSources own = plan_segment(product, segment).value_or(OperandSources{});
      for (std::size_t i = 0; i < own.metadata.size(); ++i) {
        const BoxDim& run = own.by_stretch[0][i].middle;
        rows = std::gcd(rows, std::gcd(own.metadata[i].row.offset, run.box_divisor));
        for (const AffineTerm& term : own.metadata[i].row.terms) {
          if (!run.position.uses(term.variable)) rows = std::gcd(rows, term.step);
        }
      }
    }
  }
  return rows >= kFragmentSide ? static_cast<int>(rows) : 0;
}

/// The first of the steps from `start` on, if each of those is twice the one before; `otherwise` if there are none.
std::optional<std::int64_t> doubling_step(const Shape& steps, std::size_t start, std::int64_t otherwise) {
  for (std::size_t bit = start + 1; bit < steps.size(); ++bit) {
    if (steps[bit] != 2 * steps[bit - 1]) return std::nullopt;
  }
  return start < steps.size() ? steps[start] : otherwise;
}

/// Whether one load of at most 16 bytes, and a swap of nibbles, give a lane the eight nibbles of its register.
bool suits_one_load(Shape register_steps) {
  constexpr int kNibblesInAWord = 8;
  std::ranges::sort(register_steps);
  const std::int64_t last = register_steps[1] < kNibblesInAWord ? kNibblesInAWord : 2 * kNibblesInAWord;
  return register_steps[0] == 1 && register_steps[2] <= last;
}

}  // namespace

std::optional<MetadataTiles> metadata_tiles(const SparseWeight& weight) {
  constexpr int kWarpRowBits = 4;
  constexpr int kTileRowBits = 6;
  const bool is_wide = bytes_of(weight.values.dtype) == 2;
  const int four_bits = is_wide ? 3 : 4;
  if (!weight.stepped) return std::nullopt;
  const auto& [bytes, rows, fours] = *weight.stepped;
  if (std::ssize(rows) < kWarpRowBits || std::ssize(fours) < four_bits) return std::nullopt;
  MetadataTiles tiles{.row_steps = {rows.begin(), rows.begin() + kWarpRowBits},
                      .four_steps = {fours.begin(), fours.begin() + four_bits},
                      .k = 4 << four_bits};
  // A warp's 16 rows fill their part of a tile, and the four warps' parts follow one another.
  Shape steps = tiles.row_steps;
  steps.insert(steps.end(), tiles.four_steps.begin(), tiles.four_steps.end());
  std::ranges::sort(steps);
  steps.insert(steps.end(), rows.begin() + kWarpRowBits, rows.begin() + std::min<int>(kTileRowBits, std::ssize(rows)));
  if (doubling_step(steps, 0, 0) != 1 || !suits_one_load({fours[0], fours[1], is_wide ? rows[3] : fours[2]}))
    return std::nullopt;

  const std::int64_t nibbles = kMetadataTileRows * tiles.k / 4;
  const std::int64_t along = doubling_step(fours, four_bits, nibbles).value_or(0);
  const std::int64_t down = doubling_step(rows, kTileRowBits, nibbles).value_or(0);
  tiles.counts = {ceil_div(2 * weight.values.shape[1], tiles.k), ceil_div(weight.values.shape[0], kMetadataTileRows)};
  tiles.byte_strides = {along / 2, down / 2};
  const bool is_inside = (tiles.counts[0] - 1) * along + (tiles.counts[1] - 1) * down + nibbles <= 2 * bytes.shape[0];
  const bool is_aligned = std::gcd(along, down) % (2 * kAlignment) == 0 && std::min(along, down) >= nibbles;
  return is_inside && is_aligned ? std::optional(tiles) : std::nullopt;
}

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
  const bool reads_steps = stepped_box_rows(product, cells) > 0;
  for (const auto& [index, weight] : product.sparse) {
    drop_sweeps_into({Buffer::Kind::Workspace, index}, cells);
    if (reads_steps) drop_sweeps_into(weight.metadata.buffer, cells);
  }
  return cells;
}

OperandPlan plan_sparse_b(const Product& product, const Cells& cells, const Gemm& lowered) {
  OperandPlan plan{.dtype = product.b_type(), .is_sparse = true, .stepped_box_rows = stepped_box_rows(product, cells)};
  for (const Segment& segment : lowered.segments) {
    plan.by_segment.push_back(plan_segment(product, segment).value_or(OperandSources{}));
  }
  return plan;
}

}  // namespace epifuse
