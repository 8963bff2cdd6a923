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

std::string describe(DType dtype, const Shape& shape) {
  return fmt::format("{}[{}]", name_of(dtype), fmt::join(shape, ", "));
}

}  // namespace epifuse
