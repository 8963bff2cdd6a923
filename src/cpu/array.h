// The interpreter's values, and the way to visit their elements.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/convert.h"

namespace epifuse::cpu {

/// A strided view that keeps its memory alive. Elements stay in the type that they came in, and widen as they are read.
struct Array : Tensor {
  /// Null for the caller's memory.
  std::shared_ptr<void> owner;
};

/// Contiguous and not initialised.
Array allocate(DType dtype, const Shape& shape);
/// Converts each element. The two have one shape.
void copy(const Tensor& from, const Tensor& to);
/// A contiguous copy.
Array copy_as(const Tensor& from, DType dtype);

/// The address `offset` elements from the tensor's first.
void* element_at(const Tensor& tensor, std::int64_t offset);

/// Elements that are worth a thread's start.
constexpr std::int64_t kGrain = std::int64_t{1} << 16;

/// Visits tensors of one shape together, in row-major order, by runs of evenly spaced elements.
class Walk {
 public:
  static constexpr int kMostTensors = 4;
  /// Short enough for a run to be widened on the stack.
  static constexpr std::int64_t kLongestRun = 512;

  using Offsets = std::array<std::int64_t, kMostTensors>;

  explicit Walk(std::vector<const Tensor*> tensors);

  [[nodiscard]] std::int64_t size() const { return size_; }

  /// Calls `visit(offsets, count)` for each run of the elements numbered from `begin` up to `end`.
  template <class Visitor>
  void for_each_run(std::int64_t begin, std::int64_t end, const Visitor& visit) const {
    while (begin < end) {
      const std::int64_t count = std::min({end - begin, dims_[0].size - begin % dims_[0].size, kLongestRun});
      visit(offsets_of(begin), count);
      begin += count;
    }
  }

  [[nodiscard]] Elements<const void> source(std::size_t tensor, const Offsets& offsets) const;
  [[nodiscard]] Elements<void> target(std::size_t tensor, const Offsets& offsets) const;

 private:
  struct Dim {
    std::int64_t size = 1;
    Offsets strides{};
  };

  [[nodiscard]] Offsets offsets_of(std::int64_t element) const;

  std::vector<const Tensor*> tensors_;
  /// Innermost first, and merged wherever every tensor allows it. Never empty.
  std::vector<Dim> dims_;
  std::int64_t size_;
};

}  // namespace epifuse::cpu
