#include "cpu/views.h"

#include <optional>

#include "ir/types.h"

namespace epifuse::cpu {
namespace {

/// Deals the tensor's dims out to `shape`, innermost first. A new dim may span old ones only if they are evenly spaced.
std::optional<Shape> strides_for(const Tensor& tensor, const Shape& shape) {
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

}  // namespace

Array reshape(Array array, const Shape& shape) {
  const std::optional<Shape> strides = strides_for(array, shape);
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
