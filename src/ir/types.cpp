#include "ir/types.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

namespace epifuse {
namespace {

struct TypeFacts {
  std::string_view name;
  int bytes;
};

// In the order of DType.
constexpr std::array<TypeFacts, 12> kTypes = {{
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
}};

}  // namespace

std::string_view name_of(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)).name; }

int bytes_of(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)).bytes; }

bool is_floating(DType dtype) { return dtype >= DType::Float8E4M3; }

bool is_fp8(DType dtype) { return dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2; }

DType compute_type(DType dtype) { return is_floating(dtype) ? DType::Float32 : dtype; }

std::int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

// Deals the tensor's dims out to `shape`, innermost first. A new dim may span old ones only if they are evenly spaced.
std::optional<Shape> reshaped_strides(const Tensor& tensor, const Shape& shape) {
  if (element_count(shape) == 0) return contiguous_strides(shape);
  Shape strides(shape.size());
  std::size_t old_dim = tensor.shape.size();
  std::int64_t left = 1;
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    while (left % shape[dim] != 0) {
      --old_dim;
      if (tensor.shape[old_dim] == 1) continue;
      if (left == 1) stride = tensor.strides[old_dim];
      if (tensor.strides[old_dim] != stride * left) return std::nullopt;
      left *= tensor.shape[old_dim];
    }
    strides[dim] = stride;
    stride *= shape[dim];
    left /= shape[dim];
  }
  return strides;
}

std::string describe(DType dtype, const Shape& shape) {
  return fmt::format("{}[{}]", name_of(dtype), fmt::join(shape, ", "));
}

}  // namespace epifuse
