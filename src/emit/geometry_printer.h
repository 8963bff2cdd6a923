// Prints where things are: a position's digits, and the boxes that the main loop and the epilogue move.
#pragma once

#include <cstdint>
#include <string>

#include "emit/cell_printer.h"

namespace epifuse {

/// All that the printers of one segment share.
struct SegmentScope {
  const Plan& plan;
  const GemmPlan& gemm;
  std::size_t index;
  Parameters& parameters;
  /// Whether the code may serve other segments too. `parameters` are then the segment's own.
  bool is_generic;
  CellPrinter cells;

  SegmentScope(const Plan& plan, const GemmPlan& gemm, std::size_t index, Parameters& parameters,
               bool is_generic = false);

  [[nodiscard]] const Segment& segment() const { return gemm.layout->lowered->segments[index]; }
  [[nodiscard]] const Staging& staging() const { return gemm.staging.segments[index]; }
  [[nodiscard]] const Traffic& traffic() const { return gemm.layout->traffic[index]; }
  /// The tile's number within the segment.
  std::string column_tile();
};

/// `struct Row` with `locate_row(p, tile, offset)`, and `struct Column` with `locate_column(p, tile, offset, within)`,
/// where `within` stays inside the fragment, chunk or window at `offset`. Out of range, `valid` is false. A row's
/// digits are then those of the last row, so that loads need guard only the column.
void print_rows(Code& code, SegmentScope& scope);
void print_columns(Code& code, SegmentScope& scope);

/// kBoxes, kBoxMn and `box(p, tile, index)`, for the main loop.
void print_a_boxes(Code& code, SegmentScope& scope);
void print_b_boxes(Code& code, SegmentScope& scope);

enum class MapUser : std::uint8_t { MainLoop, Load, Store };

/// The map for a view whose boxes are `inner` by `middle` elements.
std::string tensor_map(SegmentScope& scope, MapUser user, const std::string& label, const BoxView& view, int inner,
                       int middle);
/// Where the epilogue's box at `row` and `column` starts. Past an edge that is outside the tensor, so nothing is moved.
std::string box_origin(SegmentScope& scope, MapUser user, const std::string& label, const BoxView& view);

}  // namespace epifuse
