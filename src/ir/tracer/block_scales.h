// The scales of block-scaled fp8, from each of PyTorch's layouts to a MatMul's: see BlockScales.
#pragma once

#include <cstdint>
#include <optional>

#include "ir/tracer/call.h"

namespace epifuse::tracer {

/// What one scale covers: F.ScalingType's members.
enum class Recipe : std::uint8_t { TensorWise, RowWise, BlockWise1x128, BlockWise128x128 };

/// The product of the call's first two arguments, in groups of rows if there are `ends`.
class BlockScaledProduct {
 public:
  BlockScaledProduct(const Call& call, std::optional<Traced> ends);

  /// With scales as `_scaled_mm` takes them, each shaped like its operand. `side` is 0 for A and 1 for B.
  [[nodiscard]] Traced inferred(const Traced& scale, int side) const;
  /// With scales as `F.scaled_mm` and `F.scaled_grouped_mm` take them.
  [[nodiscard]] Traced named(const Traced& scale, int side, Recipe recipe) const;

  /// The scales come from the two above.
  [[nodiscard]] Traced multiply(Traced scale_a, const Traced& scale_b) const;

 private:
  /// The shape of scales for the operand's batches, which are `height` by `width` each.
  [[nodiscard]] Shape shaped(int side, std::int64_t height, std::int64_t width) const;
  /// The operand's rows or columns.
  [[nodiscard]] std::int64_t lines(int side) const;
  [[nodiscard]] Traced unpack_groups_of_rows(const Traced& packed, const Traced& ends, Recipe recipe) const;
  [[noreturn]] void refuse(const Traced& scale, int side, std::string_view wanted) const;

  const Call& call_;
  Builder& builder_;
  std::optional<Traced> ends_;
  /// Along K.
  std::int64_t blocks_ = 0;
};

}  // namespace epifuse::tracer
