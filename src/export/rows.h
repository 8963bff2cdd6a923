// The operands of an export at other values of M than the example's.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "api/operands.h"
#include "lang/syntax.h"

namespace epifuse::aot {

/// `low`, `low + step` and on, up to `high`.
struct RowRange {
  std::int64_t low = 1;
  std::int64_t high = 1;
  std::int64_t step = 1;

  [[nodiscard]] std::int64_t count() const { return (high - low) / step + 1; }
  [[nodiscard]] std::int64_t at(std::int64_t index) const { return low + index * step; }
};

struct FollowingDims {
  std::string input;
  /// Negative ones count from the end. There may be none.
  std::vector<int> dims;
};

class RowScaling {
 public:
  /// A's rows follow M, and so do the dims in `following`, in proportion. Of the other inputs a dim does if it equals M
  /// and either stands where the product's rows do, or equals no other size of the product, which must be plain.
  RowScaling(const Function& function, const Problem& example, const std::vector<FollowingDims>& following);

  [[nodiscard]] std::int64_t example_rows() const { return rows_; }

  /// Nothing if a dim would not be whole. Dims keep their order in memory.
  [[nodiscard]] std::optional<Operands> at(std::int64_t m) const;

 private:
  Operands example_;
  std::int64_t rows_;
  std::vector<std::vector<std::size_t>> dims_of_inputs_;
};

}  // namespace epifuse::aot
