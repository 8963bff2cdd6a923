#include "cpu/block_scales.h"

#include <algorithm>

#include "cpu/product.h"
#include "cpu/views.h"
#include "ir/product.h"
#include "ir/types.h"

namespace epifuse::cpu {
namespace {

/// One block's scales, as dense float32.
Array scales_of_block(const Array& scales, std::int64_t block) {
  return copy_as(slice(scales, static_cast<int>(scales.shape.size()) - 1, block, 1, 1), DType::Float32);
}

const float* floats(const Array& array) { return static_cast<const float*>(array.data); }

}  // namespace

Array multiply_blocks(const Array& a, const Array& b, const Array& a_scales, const Array& b_scales,
                      const std::optional<Shape>& ends) {
  const std::int64_t m = a.shape[0];
  const std::int64_t k = a.shape[1];
  const std::int64_t n = b.shape.back();
  const int rows_per_scale = lines_per_scale(a_scales.shape, m);
  const int columns_per_scale = lines_per_scale(b_scales.shape, n);
  const Shape group_ends = ends.value_or(Shape{m});
  const Array result = allocate(DType::Float64, {m, n});
  auto* const totals = static_cast<double*>(result.data);
  std::fill_n(totals, m * n, 0.0);
  for (std::int64_t first = 0; first < k; first += kScaleBlock) {
    const std::int64_t depth = std::min<std::int64_t>(kScaleBlock, k - first);
    const Array left = slice(a, 1, first, 1, depth);
    const Array right = slice(b, ends ? 1 : 0, first, 1, depth);
    const Array sums = ends ? multiply_groups(left, right, Ragged::Rows, *ends) : multiply(left, right);
    const Array of_rows = scales_of_block(a_scales, first / kScaleBlock);
    const Array of_columns = scales_of_block(b_scales, first / kScaleBlock);
    for (std::int64_t group = 0, row = 0; group < std::ssize(group_ends); ++group) {
      const float* const own = floats(of_columns) + group * b_scales.shape.rbegin()[1];
      for (; row < group_ends[group]; ++row) {
        const float of_row = floats(of_rows)[row / rows_per_scale];
        for (std::int64_t column = 0; column < n; ++column)
          totals[row * n + column] +=
              double{floats(sums)[row * n + column]} * (of_row * own[column / columns_per_scale]);
      }
    }
  }
  return copy_as(result, DType::Float32);
}

}  // namespace epifuse::cpu
