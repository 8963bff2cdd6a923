// Arithmetic on row-major element numbers. Working on those rather than on coordinates makes a reshape free.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "lower/frames.h"

namespace epifuse {

struct Division {
  Affine quotient;
  Affine remainder;
};

/// An element number taken apart at one dim.
struct AroundDim {
  Affine outer;
  Affine coordinate;
  Affine inner;
  std::int64_t inner_count = 1;

  /// The number of the element at `at` of a tensor whose dim has size `size`, the other coordinates being the same.
  [[nodiscard]] Affine with(const Affine& at, std::int64_t size) const {
    return (outer * size + at) * inner_count + inner;
  }
};

/// Where a division is not affine, it first tries to split a digit of its frame, and then to add a cell that divides at
/// run time. With neither at hand it throws Inexpressible.
class Indexer {
 public:
  Indexer(Frames* frames, int frame, std::vector<Cell>* cells) : frames_(frames), frame_(frame), cells_(cells) {}

  [[nodiscard]] std::int64_t size_of(int variable) const;
  /// The greatest value of an index, none of whose steps is negative. The least is its offset.
  [[nodiscard]] std::int64_t greatest(const Affine& index) const;

  Division divide(const Affine& index, std::int64_t unit);
  /// The sum of each coordinate, of element `index` of `shape`, times its stride.
  Affine restride(const Affine& index, const Shape& shape, const Shape& strides);
  AroundDim around(const Affine& index, const Shape& shape, int dim);
  Affine clamp(const Affine& index, std::int64_t size);
  /// The coordinate that a value names, as an Index cell has it.
  Affine checked(CellId value, std::int64_t least, std::int64_t size);

 private:
  void try_split(const Affine& remainder, std::int64_t unit);
  Affine derive(CellKind kind, const Affine& index, std::int64_t divisor, std::int64_t size);

  Frames* frames_;
  int frame_;
  std::vector<Cell>* cells_;
  std::map<std::tuple<CellKind, Affine, std::int64_t, std::int64_t>, CellId> derived_;
};

}  // namespace epifuse
