#include "lower/gemms.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "ir/types.h"
#include "lower/indexer.h"

namespace epifuse {
namespace {

/// No tile, and no pair of tiles that is worth having, is taller.
constexpr std::int64_t kTallestTile = 256;

/// Where a frame's row starts in an operand that has these strides along the product's batches and rows.
Affine row_address(const Product& product, const Frame& frame, const Shape& strides) {
  std::vector<Cell> digits;
  digits.reserve(frame.digits.size());
  for (const Digit& digit : frame.digits) digits.push_back({.kind = CellKind::Digit, .size = digit.size});
  // No digit spans dims that an operand walks unevenly, so this adds no cell.
  return Indexer(nullptr, 0, &digits).restride(frame.row, product.rows, strides);
}

Affine a_address(const Product& product, const Frame& frame, const Factor& a) {
  return row_address(product, frame, a.strides) + a.offset;
}

/// Where a frame's batch starts in a B. A group of rows is no digit: the planner adds it.
Affine b_address(const Product& product, const Frame& frame, const Factor& b) {
  if (product.ragged == Ragged::Rows) return {b.offset};
  Shape strides = b.strides;
  strides[strides.size() - 2] = 0;
  return row_address(product, frame, strides) + b.offset;
}

/// Whether any B changes with a digit.
bool moves_b(const Product& product, const Frame& frame, int digit) {
  for (const Stretch& stretch : product.stretches) {
    for (const std::optional<Factor>& b : stretch.b) {
      if (b && b_address(product, frame, *b).uses(digit)) return true;
    }
  }
  return false;
}

void add_b_addresses(const Product& product, const Frame& frame, Segment& segment) {
  for (const Stretch& stretch : product.stretches) {
    std::vector<std::optional<Affine>>& addresses = segment.b_addresses.emplace_back();
    for (const Affine& tap : segment.taps) {
      const int block = product.block_at(tap.offset);
      std::optional<Affine>& address = addresses.emplace_back();
      if (const std::optional<Factor>& b = stretch.b[block]) {
        address = b_address(product, frame, *b) + (tap + -product.block_starts[block]) * b->strides.back();
      }
    }
  }
}

Gemm start_gemm(const Product& product, const Frame& frame, int first_tiled) {
  Gemm gemm{{}, first_tiled, frame.row_digits()};
  gemm.row = frame.row;
  gemm.has_b_for_each_batch = product.ragged == Ragged::K;
  for (const Stretch& stretch : product.stretches) gemm.a_addresses.push_back(a_address(product, frame, stretch.a));
  for (int digit = 0; digit < first_tiled; ++digit) {
    gemm.has_b_for_each_batch = gemm.has_b_for_each_batch || moves_b(product, frame, digit);
  }
  return gemm;
}

bool interleave(const Affine& first, const Affine& second) {
  return first.terms == second.terms && !first.terms.empty() &&
         std::abs(first.offset - second.offset) < first.terms.back().step;
}

bool are_related(const Segment& first, const Segment& second) {
  if (first.window_digit >= 0 && second.window_digit >= 0 && first.window_digit != second.window_digit) return false;
  std::set<Affine> taps(first.taps.begin(), first.taps.end());
  taps.insert(second.taps.begin(), second.taps.end());
  if (std::ssize(taps) * std::max(narrowest_tap(first), narrowest_tap(second)) > kWidestTile) return false;
  return std::ranges::any_of(first.taps, [&](const Affine& one) {
    return std::ranges::any_of(second.taps,
                               [&](const Affine& other) { return one == other || interleave(one, other); });
  });
}

/// A warp that reduces its rows must hold no two that go to different results.
int first_digit_reduced_with_rows(const Segment& segment, int row_digits) {
  int first = 0;
  for (const Partial& partial : segment.partials) {
    for (int digit = 0; partial.over_rows && digit < row_digits; ++digit) {
      if (partial.result.uses(digit)) first = std::max(first, digit + 1);
    }
  }
  return first;
}

}  // namespace

int first_tileable_digit(const Product& product, const Frame& frame) {
  if (product.ragged != Ragged::None) return product.ragged == Ragged::K && product.groups() > 1 ? 1 : 0;
  const int last = frame.row_digits() - 1;
  int first = last + 1;
  for (std::int64_t rows = 1; first > 0; --first) {
    // Once tiles come out even, batches cost nothing, and what is per batch is constant in a tile.
    if (rows % kTallestTile == 0) break;
    const auto is_even = [&](const Stretch& stretch) {
      const Affine a = a_address(product, frame, stretch.a);
      return a.step_of(first - 1) == a.step_of(last) * rows;
    };
    if (moves_b(product, frame, first - 1) || !std::ranges::all_of(product.stretches, is_even)) break;
    rows *= frame.digits[first - 1].size;
    if (rows > kMostTiledRows) break;
  }
  return first;
}

void merge_related(Frames& frames, const std::vector<Segment>& segments) {
  try {
    for (int first = 0; first < frames.size(); ++first) {
      for (int second = first + 1; second < frames.size(); ++second) {
        if (frames[first].congruent(frames[second]) && are_related(segments[first], segments[second])) {
          frames.merge(first, second);
        }
      }
    }
  } catch (const Inexpressible&) {  // NOLINT(bugprone-empty-catch): apart they are slower, but as right
  }
}

std::vector<Gemm> make_gemms(const Product& product, const Frames& frames, std::vector<Segment> segments) {
  std::vector<int> first_tiled(frames.size());
  for (int frame = 0; frame < frames.size(); ++frame) {
    first_tiled[frame] = first_tileable_digit(product, frames[frame]);
    for (int other = 0; other < frames.size(); ++other) {
      if (!frames[other].has_rows_of(frames[frame])) continue;
      const int needed = first_digit_reduced_with_rows(segments[other], frames[frame].row_digits());
      first_tiled[frame] = std::max(first_tiled[frame], needed);
    }
  }

  std::vector<Gemm> gemms;
  std::vector<std::pair<int, std::size_t>> frame_and_taps;  // of each GEMM
  for (int frame = 0; frame < frames.size(); ++frame) {
    Segment& segment = segments[frame];
    if (segment.taps.empty()) continue;
    add_b_addresses(product, frames[frame], segment);
    auto home = std::ranges::find_if(frame_and_taps, [&](const auto& gemm) {
      return frames[gemm.first].has_rows_of(frames[frame]) &&
             (gemm.second + segment.taps.size()) * product.stretches.size() <= kMostBSources;
    });
    if (home == frame_and_taps.end()) {
      gemms.push_back(start_gemm(product, frames[frame], first_tiled[frame]));
      home = frame_and_taps.insert(home, {frame, 0});
    }
    home->second += segment.taps.size();
    gemms[home - frame_and_taps.begin()].segments.push_back(std::move(segment));
  }
  return gemms;
}

}  // namespace epifuse
