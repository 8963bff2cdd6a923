// A B that is computed from narrow codes, as the cells that give one weight. A main loop runs them in registers.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/problem.h"
#include "lower/cells.h"

namespace epifuse {

/// A weight's place is given by the first cells: which of B's matrices it is in, which column, and its k. The low bits
/// of k are a digit each, so that an address shows which of them it follows.
constexpr CellId kMatrixDigit = 1;
constexpr CellId kFeatureDigit = 2;
constexpr CellId kUpperKDigit = 3;
constexpr CellId kFirstBitOfK = 4;

/// The K of one wgmma on 16-bit types.
constexpr int kSliceK = 16;
/// No step of a main loop that decodes is longer.
constexpr int kLongestDecodedStep = 256;

struct Decoding {
  Body body;
  /// The weight, before it is rounded to the product's type.
  CellId weight = 0;
  int bits_of_k = 0;

  /// The Load of the codes, and all of them as [matrices, K / packing, N].
  CellId codes = 0;
  Factor stored;
  /// The weights in one stored element.
  int packing = 1;

  /// For each cell: whether it depends on the codes, and over how long an aligned run of k it is constant.
  std::vector<bool> follows_codes;
  std::vector<int> run_lengths;

  /// Whether the cell is the same over a slice of K, as a group's scale is. Other cells are computed for each weight.
  [[nodiscard]] bool is_parameter(CellId id) const { return !follows_codes[id] && run_lengths[id] >= kSliceK; }
  /// The longest aligned run of k over which all parameters are constant. Above kLongestDecodedStep, none follows k.
  [[nodiscard]] int group_k() const;
  [[nodiscard]] int bits_per_weight() const;
};

/// One for each block, all of one form, or none unless every B can be decoded by a main loop.
std::vector<Decoding> find_decodings(const Problem& problem);

/// The value of each cell that follows from nothing but a stored element, `code`, and the `known_bits` low bits of k.
std::vector<std::optional<Number>> evaluate_cells(const Decoding& decoding, std::int64_t code, int k, int known_bits);

/// Which of B's matrices a tap's columns are in, if B has batches, and which of its columns they are.
struct TapPlace {
  int block = 0;
  Affine matrix;
  Affine feature;
};
TapPlace place_of_tap(const Product& product, const Segment& segment, std::size_t tap);

}  // namespace epifuse
