// Where each element of the product lies in some other tensor. Following this through a graph's views tells what a
// visitor needs to know of an input or output: one stride for each axis, or that there is none.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "epifuse/tensor.h"

namespace epifuse::evt {

/// In CUTLASS's order. All batch dims count as one axis.
enum Axis : std::uint8_t { kM, kN, kBatch };
using PerAxis = std::array<std::int64_t, 3>;

struct Digit {
  std::int64_t size = 1;
  std::int64_t stride = 0;

  auto operator<=>(const Digit&) const = default;
};

/// Element (m, n, batch) lies at `offset` plus each digit of each coordinate times its stride.
struct Placement {
  std::int64_t offset = 0;
  /// The least significant first. None has size 1 and no two could be one, so equal maps compare equal.
  std::array<std::vector<Digit>, 3> digits;

  auto operator<=>(const Placement&) const = default;

  /// 0 for an axis of size 1. Nothing if a reshape has split an axis for good.
  [[nodiscard]] std::optional<PerAxis> strides() const;
};

/// The product's own, in a contiguous [batch, M, N].
Placement place_product(const PerAxis& sizes);

/// `from` counts the elements of `shape` in row-major order; the result gives their offsets under `strides`. Nothing if
/// a digit straddles two dims unevenly.
std::optional<Placement> restride(const Placement& from, const Shape& shape, const Shape& strides);

}  // namespace epifuse::evt
