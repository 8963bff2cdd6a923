#include "lower/partials.h"

#include <algorithm>
#include <map>

#include "ir/types.h"
#include "lower/gemms.h"

namespace epifuse {
namespace {

/// Tiles are cut to the reduced rows only if that leaves this many in a tile.
constexpr std::int64_t kFewestRowsWorthATile = 32;

std::int64_t count_of(const Frame& frame, const Affine& index) {
  std::int64_t count = 1;
  for (const AffineTerm& term : index.terms) count *= frame.digits[term.variable].size;
  return count;
}

bool can_reduce_rows(const Product& product, const Frame& frame, const ReducedPatch& patch, bool may_cut_tiles) {
  std::int64_t rows = 1;
  for (int digit = frame.row_digits() - 1; digit >= first_tileable_digit(product, frame); --digit) {
    if (patch.result.uses(digit)) return may_cut_tiles && rows >= kFewestRowsWorthATile;
    rows *= frame.digits[digit].size;
  }
  return true;
}

bool have_same_slots(const Frames& frames, const ReducedPatch& one, const ReducedPatch& other, bool over_columns) {
  if (one.addend != other.addend) return false;
  if (one.frame == other.frame) return true;
  return !over_columns && frames[one.frame].has_rows_of(frames[other.frame]) &&
         count_of(frames[one.frame], one.addend) == count_of(frames[other.frame], other.addend);
}

}  // namespace

std::vector<Partial> find_partials(const Problem& problem, NodeId reduce, const std::vector<ReducedPatch>& patches,
                                   const Frames& frames) {
  const Node& node = problem.graph.nodes[reduce];
  const bool over_columns = std::ranges::none_of(
      patches, [&](const ReducedPatch& patch) { return uses_axis(frames[patch.frame], patch.result, Axis::Column); });
  const bool may_cut_tiles = !over_columns && problem.product.ragged == Ragged::None;
  const bool over_rows = std::ranges::all_of(patches, [&](const ReducedPatch& patch) {
    return can_reduce_rows(problem.product, frames[patch.frame], patch, may_cut_tiles);
  });
  if (!over_rows && !over_columns) return {};

  struct Share {
    int number;
    const ReducedPatch* first;
    std::int64_t results;
  };
  std::map<std::int64_t, Share> shares;  // by their first addend
  std::vector<Partial> partials;
  for (const ReducedPatch& patch : patches) {
    const Share fresh{static_cast<int>(shares.size()), &patch, 0};
    Share& share = shares.try_emplace(patch.addend.offset, fresh).first->second;
    if (!have_same_slots(frames, *share.first, patch, over_columns)) return {};
    share.results += count_of(frames[patch.frame], patch.result);
    partials.push_back({.reduction = node.reduction,
                        .result = patch.result,
                        .over_rows = over_rows,
                        .over_columns = over_columns,
                        .share = share.number});
    for (const AffineTerm& term : patch.addend.terms) partials.back().reduced_digits.push_back(term.variable);
  }
  const auto is_whole = [&](const auto& entry) { return entry.second.results == element_count(node.shape); };
  return std::ranges::all_of(shares, is_whole) ? partials : std::vector<Partial>{};
}

}  // namespace epifuse
