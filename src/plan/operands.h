// How the main loop reads A and B: where they lie if it can, and else from a repacked copy.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/axes.h"
#include "plan/decoding.h"

namespace epifuse {

/// An operand that is not K-major comes in boxes that are this long in M or N.
constexpr int kMnMajorBoxSide = 64;

/// A copy of some of A's rows or B's columns into temporary `destination`, K-major and dense.
struct Repack {
  Buffer source;
  DType source_type = DType::Float16;
  std::int64_t offset = 0;
  Buffer destination;
  /// The digits of a row's number in the copy, outermost first.
  Shape sizes;
  Shape strides;
  std::int64_t k = 0;
  std::int64_t k_stride = 0;
  /// The distance between the copy's rows.
  std::int64_t pitch = 0;
};

/// The metadata of a sparse source, and which of its rows a column is.
struct MetadataSource {
  const SparseWeight* weight = nullptr;
  Affine row;
};

/// Where one segment finds one operand.
struct OperandSources {
  /// For each stretch: one for A; for B one for each tap, or for each two if `is_paired`.
  std::vector<std::vector<BoxView>> by_stretch;
  /// Two taps are neighbouring columns, which are loaded together and parted in registers.
  bool is_paired = false;
  /// For each source of a sparse B.
  std::vector<MetadataSource> metadata;

  [[nodiscard]] std::size_t in_a_stretch() const { return by_stretch[0].size(); }
};

struct OperandPlan {
  /// As multiplied.
  DType dtype = DType::Float16;
  bool is_k_major = true;
  /// One for A; for B one for each segment.
  std::vector<OperandSources> by_segment;
  std::vector<Repack> repacks;
  /// Whether the sources are the kept half of 2:4 sparse weights.
  bool is_sparse = false;
  /// If their stepped metadata is read in place: the most rows that a box of it may have. Else 0.
  int stepped_box_rows = 0;
  /// For the codes of narrow weights, which `dtype` is then the type of: the weights in one element.
  int packing = 1;

  /// The dim of a source that follows M or N rather than K.
  [[nodiscard]] const BoxDim& mn_dim(const BoxView& source) const { return is_k_major ? source.middle : source.inner; }
};

/// K as the main loop sees it: an empty sum is repacked as one zero.
std::int64_t multiplied_k(std::int64_t k);

/// `dtype` is the type to multiply in. Repacks add to `temporaries`.
OperandPlan plan_a(const Problem& problem, const Gemm& lowered, const AxisLayout& rows, DType dtype,
                   std::vector<Temporary>& temporaries);
OperandPlan plan_b(const Problem& problem, const Gemm& lowered, const std::vector<AxisLayout>& columns, DType dtype,
                   std::vector<Temporary>& temporaries);

/// The codes of B, if TMA can read them all where they lie.
std::optional<OperandPlan> plan_codes(const Problem& problem, const Gemm& lowered,
                                      const std::vector<AxisLayout>& columns, const std::vector<Decoding>& decodings);

/// Drops the temporary of a computed factor that the main loop does without, and the sweep that fills it.
void drop_sweeps_into(Buffer factor, Cells& cells);

/// What the width of a segment's taps must be a multiple of.
int tap_width_unit(const Segment& segment, const OperandPlan& b, const OperandSources& own);

/// How a tile's share of each source is cut into boxes.
struct BoxCut {
  /// The rows of A, or columns of B, in a box.
  int mn = 0;
  int per_source = 1;
  /// For A: whether rows past its last are left as they lie in the stage. The box that they cut has a map of its own.
  bool is_trimmed = false;
};

/// `width` is the tile's rows, or a tap's columns. `is_shared` asks for boxes that two blocks can split between them.
BoxCut cut_boxes(const OperandPlan& operand, const OperandSources& own, int width, bool by_tma, bool is_shared);

}  // namespace epifuse
