// Recognises the common decodings by what they compute, so that the main loop can do them on pairs of weights.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "plan/decoding.h"

namespace epifuse {

/// For each of a pair of weights: `constant`, plus `factor` times the parameter if there is one.
struct PairOperand {
  std::array<double, 2> constant{};
  std::optional<CellId> parameter;
  double factor = 1;
};

/// One multiply-add on a pair of 16-bit floats.
struct PairFma {
  PairOperand multiplier;
  PairOperand addend;
};

/// A cell on the way from a code's value to the weight: a cast, or an op whose other operand is a parameter.
struct Link {
  CellId cell = 0;
  std::optional<CellId> parameter;
  bool parameter_is_first = false;

  bool operator==(const Link&) const = default;
};

/// Each two neighbouring weights come from the nibbles of one byte, or from a byte each.
struct Recipe {
  enum class Source : std::uint8_t {
    Integer,  ///< the code's value is the code, with the bits of `flip` inverted, plus a whole number
    Table,    ///< any function of a nibble. The lanes of a warp hold its 16 values
    Float,    ///< the code is an fp8
  };

  Source source = Source::Integer;
  /// The cell with the value of the code at k = 0.
  CellId value = 0;
  /// For nibbles: which byte of a word has each of its four pairs, and whether a pair starts with the high nibble.
  std::array<int, 4> byte_of_pair{};
  bool is_high_first = false;
  std::vector<Link> links;

  /// For an Integer: the pair's bytes, one in each half of a word, are masked and then flipped. That gives two floats,
  /// which the first of the `fmas` turn into the values.
  std::uint32_t mask = 0;
  std::uint32_t flip = 0;
  /// Whether `fmas` go on to do all the links, with the same roundings. If not, links are computed in float32.
  bool is_packed = false;
  std::vector<PairFma> fmas;
};

/// Nothing if the decoding must run as its cells, weight by weight. `dtype` is the product's.
std::optional<Recipe> find_recipe(const Decoding& decoding, DType dtype);

/// About how many issue slots a thread needs to decode two weights.
int pair_cost(const Decoding& decoding, const std::optional<Recipe>& recipe);

}  // namespace epifuse
