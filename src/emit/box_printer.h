// The parts of an epilogue that move full-size tensors through a warp's slots.
#pragma once

#include <set>
#include <string>

#include "emit/geometry_printer.h"

namespace epifuse {

/// The code expects `top` and `left`, the chunk's place in the tile, `step`, the fragment's in the chunk, and `i`, the
/// cell's in the fragment.
class BoxPrinter {
 public:
  explicit BoxPrinter(SegmentScope& scope) : scope_(scope), staging_(scope.staging()) {}

  /// Before the main loop. Returns the tile's feed.
  std::string declare(Code& code);

  void begin_chunk(Code& code) const;
  /// Reads the inputs' fragments at `ahead`, and adds the cells of those at `step` to `given`.
  void read_ahead(Code& code, Given& given) const;
  void begin_fragment(Code& code) const;
  /// Where a cell puts its value for a store, or nothing if that store is not staged.
  [[nodiscard]] std::string destination(int store) const;
  void end_fragment(Code& code) const;
  void end_chunk(Code& code);

 private:
  [[nodiscard]] std::string label(const PlacedBox& box) const;
  [[nodiscard]] std::string type(const PlacedBox& box) const { return label(box) + "_box"; }
  [[nodiscard]] std::string_view value_type(const PlacedBox& box) const;
  /// Whether a slot is refilled during the next chunk, which gives its outputs time to leave.
  [[nodiscard]] bool refills_late() const;
  std::string map(const PlacedBox& box);
  std::string origin(const PlacedBox& box);
  std::string streams();
  void print_copy(Code& code, const PlacedBox& box);

  SegmentScope& scope_;
  const Staging& staging_;
};

}  // namespace epifuse
