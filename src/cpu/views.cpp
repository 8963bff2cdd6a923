#include "cpu/views.h"

#include <optional>

#include "ir/types.h"

namespace epifuse::cpu {

Array reshape(Array array, const Shape& shape) {
  const std::optional<Shape> strides = reshaped_strides(array, shape);
  if (!strides) array = copy_as(array, array.dtype);
  array.strides = strides.value_or(contiguous_strides(shape));
  array.shape = shape;
  return array;
}

Array expand(Array array, const Shape& shape) {
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (array.shape[dim] != shape[dim]) array.strides[dim] = 0;
  }
  array.shape = shape;
  return array;
}

Array permute(const Array& array, const std::vector<int>& dims) {
  Array result = array;
  for (std::size_t dim = 0; dim < dims.size(); ++dim) {
    result.shape[dim] = array.shape[dims[dim]];
    result.strides[dim] = array.strides[dims[dim]];
  }
  return result;
}

Array slice(Array array, int dim, std::int64_t start, std::int64_t step, std::int64_t size) {
  array.shape[dim] = size;
  if (element_count(array.shape) > 0) array.data = element_at(array, start * array.strides[dim]);
  if (size > 1) array.strides[dim] *= step;
  return array;
}

}  // namespace epifuse::cpu
