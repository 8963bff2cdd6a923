// The parts of an epilogue that reduce a warp's cells, and store the partials.
#pragma once

#include <string>

#include "emit/geometry_printer.h"

namespace epifuse {

/// A partial that is `over_columns` is kept for each row, through the whole tile. Any other is kept for each column,
/// through one span.
class PartialPrinter {
 public:
  explicit PartialPrinter(SegmentScope& scope) : scope_(scope), partials_(scope.segment().partials) {}

  void begin_tile(Code& code) const;
  void begin_span(Code& code) const;
  void begin_fragment(Code& code) const;
  void take_cell(Code& code, std::size_t partial, const std::string& value) const;
  void end_fragment(Code& code) const;
  void end_span(Code& code);
  void end_tile(Code& code);

 private:
  [[nodiscard]] std::string reducer(std::size_t partial) const;
  std::string address(std::size_t partial);

  SegmentScope& scope_;
  const std::vector<Partial>& partials_;
};

}  // namespace epifuse
