// What a segment's epilogue moves and computes, as far as that does not depend on the tile.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "plan/axes.h"

namespace epifuse {

/// A full-size input or output that can pass through shared memory.
struct Transfer {
  bool is_store = false;
  /// Load cells, or indices of stores. With several, each cell has that many neighbouring elements.
  std::vector<int> lanes;
  BoxView view;
  /// Memory is contiguous down the rows.
  bool is_transposed = false;
  /// Other tiles read the same elements.
  bool is_broadcast = false;
  /// Loads always go by TMA. A store that cannot is copied out by the warp, `copy_width` elements at a time.
  bool by_tma = false;
  int copy_width = 1;

  [[nodiscard]] int cell_bytes() const;
  [[nodiscard]] const BoxDim& column_dim() const { return is_transposed ? view.middle : view.inner; }
};

struct Traffic {
  /// For each cell.
  std::vector<Variation> variation;
  /// Loads first. Whatever is not listed here, or finds no room, is accessed by each thread for itself.
  std::vector<Transfer> transfers;
  /// Values that vary only by column and need a load: worth computing once a tile, into shared memory.
  std::vector<CellId> vectors;
  /// Loads of a table with a row for each group, such as `bias[ids]`. A tile's rows usually all pick the same, so these
  /// are vectors too, made for its first row. A warp that finds other picks reads for itself.
  std::vector<CellId> group_loads;
  /// Loads that are the same along a row, which wait in registers.
  std::vector<CellId> row_loads;
  bool reduces_columns = false;
  /// The full-size loads that are not among the transfers.
  int plain_loads = 0;
  /// Estimates for one cell: issue slots, and bytes of global memory. And registers beside the accumulators.
  int cost = 0;
  int bytes = 0;
  int registers = 0;

  [[nodiscard]] bool is_by_group(CellId cell) const;
};

Traffic analyse_traffic(const Problem& problem, const Segment& segment, const AxisLayout& rows,
                        const AxisLayout& columns, bool has_tma);

/// The cells needed for `roots`, in order. One that `is_given` is listed, but what it depends on is not.
std::vector<CellId> cone_of(const Body& body, const std::vector<CellId>& roots,
                            const std::function<bool(CellId)>& is_given);

/// The values that a segment stores or reduces, and then the indices that its stores go by.
std::vector<CellId> results_of(const Segment& segment);

}  // namespace epifuse
