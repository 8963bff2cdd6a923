// Facts about element types and shapes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "epifuse/tensor.h"

namespace epifuse {

/// PyTorch's name: "bfloat16".
std::string_view name_of(DType dtype);
int bytes_of(DType dtype);
bool is_floating(DType dtype);
bool is_fp8(DType dtype);
/// The type that values are computed in: float32 for every floating type.
DType compute_type(DType dtype);

std::int64_t element_count(const Shape& shape);
Shape contiguous_strides(const Shape& shape);
/// The strides that show `tensor`'s elements, in row-major order, at `shape`; nothing if that takes a copy.
std::optional<Shape> reshaped_strides(const Tensor& tensor, const Shape& shape);
/// "bfloat16[4, 8]".
std::string describe(DType dtype, const Shape& shape);

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t unit) { return (value + unit - 1) / unit; }
constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) { return ceil_div(value, unit) * unit; }

}  // namespace epifuse
