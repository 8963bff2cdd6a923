// How the main loop reads A and B: where they lie if it can, and else from a repacked copy.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/axes.h"

namespace epifuse {

/// An operand that is not K-major comes in boxes of this many lines.
constexpr int kMajorBoxLines = 64;

/// A copy of some of an operand's lines into temporary `destination`, K-major and dense.
struct Repack {
  Address source;
  Buffer destination;
  /// The digits of a line's number, outermost first.
  Shape sizes;
  Shape strides;
  std::int64_t k_stride = 0;
  /// The stretch of K that the source holds.
  std::int64_t first_k = 0;
  std::int64_t k = 0;
};

/// The lines of one operand, for one segment.
struct OperandLines {
  /// One for A; for B one for each tap, or for each two if `is_paired`.
  std::vector<BoxView> sources;
  /// Two taps are neighbouring columns, which are loaded together and parted in registers.
  bool is_paired = false;
};

struct OperandPlan {
  /// As multiplied.
  DType dtype = DType::Float16;
  bool is_k_major = true;
  /// One for A; for B one for each segment.
  std::vector<OperandLines> lines;
  std::vector<Repack> repacks;
  /// Where A goes on after its one source, if it is read in two parts. Lines are numbered alike in both.
  std::optional<BoxView> tail;

  /// The run of a source that follows the lines rather than K.
  [[nodiscard]] const Run& line_run(const BoxView& source) const { return is_k_major ? source.lines : source.inner; }
};

/// K as the main loop sees it: an empty sum is repacked as one zero.
std::int64_t multiplied_k(const Product& product);
/// The distance between the lines of a repacked operand.
std::int64_t repacked_pitch(const Product& product, DType dtype);

/// `dtype` is the type to multiply in. Repacks add to `temporaries`. Without TMA, an A in two parts is repacked as one.
OperandPlan plan_a(const Problem& problem, const Pass& pass, const AxisLayout& rows, DType dtype, bool has_tma,
                   std::vector<Temporary>& temporaries);
OperandPlan plan_b(const Problem& problem, const Pass& pass, const std::vector<AxisLayout>& columns, DType dtype,
                   std::vector<Temporary>& temporaries);

/// What the width of a segment's taps must be a multiple of.
int tap_width_unit(const Segment& segment, const OperandPlan& b, const OperandLines& lines);

/// How a tile's lines of each source are cut into boxes.
struct BoxCut {
  int lines = 0;
  int per_source = 1;
};

/// `width` is the tile's rows, or a tap's columns. `is_shared` asks for boxes that two blocks can split between them.
BoxCut cut_boxes(const OperandPlan& operand, const OperandLines& lines, int width, bool by_tma, bool is_shared);

}  // namespace epifuse
