#include "export/rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "ir/problem.h"
#include "ir/types.h"

namespace epifuse::aot {
namespace {

using Dims = std::vector<std::size_t>;

Dims guess_dims(const Tensor& input, const Product& product) {
  const bool is_unique =
      std::ranges::count(product.stretches[0].a.shape, product.m()) == 1 && product.n() != product.m();
  Dims dims;
  for (std::size_t dim = 0; dim < input.shape.size(); ++dim) {
    if (input.shape[dim] == product.m() && (is_unique || dim + 2 == input.shape.size())) dims.push_back(dim);
  }
  return dims;
}

/// The dim of an input that runs down the rows of `a`, which is a view of it.
Dims row_dims(const Tensor& input, const Factor& a) {
  for (std::size_t dim = input.shape.size(); dim-- > 0;) {
    if (input.shape[dim] == a.shape.rbegin()[1] && input.strides[dim] == a.strides.rbegin()[1]) return {dim};
  }
  return {};
}

Dims marked_dims(const Tensor& input, const FollowingDims& marks) {
  const auto rank = std::ssize(input.shape);
  Dims dims;
  for (const int dim : marks.dims) {
    if (dim < -rank || dim >= rank) {
      throw OperandError(fmt::format("input '{}' is {}, so it has no dim {} to follow M", marks.input,
                                     describe(input.dtype, input.shape), dim));
    }
    dims.push_back((dim + rank) % rank);
  }
  return dims;
}

/// Of two dims with one stride, one has size 1, and is taken for the inner.
Shape dense_strides(const Tensor& like, const Shape& shape) {
  Dims inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  std::ranges::stable_sort(inner_first, {},
                           [&](std::size_t dim) { return std::pair(like.strides[dim], like.shape[dim]); });
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (const std::size_t dim : inner_first) {
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

/// Says whether the sizes are whole.
bool scale(Tensor& tensor, const Dims& dims, std::int64_t from, std::int64_t to) {
  const std::int64_t common = std::gcd(from, to);
  Shape shape = tensor.shape;
  for (const std::size_t dim : dims) {
    if (tensor.shape[dim] % (from / common) != 0) return false;
    if (__builtin_mul_overflow(tensor.shape[dim] / (from / common), to / common, &shape[dim])) return false;
  }
  if (shape == tensor.shape) return true;
  tensor.strides = dense_strides(tensor, shape);
  tensor.shape = shape;
  return true;
}

}  // namespace

RowScaling::RowScaling(const Function& function, const Problem& example, const std::vector<FollowingDims>& following)
    : example_{example.inputs, {}, example.device}, rows_(example.product.m()), dims_of_inputs_(example.inputs.size()) {
  const Product& product = example.product;
  const Factor& a = plain_stretch(product, "an export").a;
  for (int index = 0; index < std::ssize(example_.inputs); ++index) {
    const auto* input = std::get_if<Tensor>(&example_.inputs[index]);
    if (index == a.buffer.index) {
      dims_of_inputs_[index] = row_dims(*input, a);
    } else if (input != nullptr && !product.multiplies({Buffer::Kind::Input, index})) {
      dims_of_inputs_[index] = guess_dims(*input, product);
    }
  }
  for (const FollowingDims& marks : following) {
    const std::span<const Parameter> named = function.named_parameters();
    const auto index =
        std::ranges::find(named, marks.input, &Parameter::name) - named.begin() + function.implicit_parameters;
    const Tensor* input = index < std::ssize(example_.inputs) ? std::get_if<Tensor>(&example_.inputs[index]) : nullptr;
    if (input == nullptr)
      throw OperandError(fmt::format("'{}' is not a tensor input, so it cannot follow M", marks.input));
    dims_of_inputs_[index] = marked_dims(*input, marks);
  }
}

std::optional<Operands> RowScaling::at(std::int64_t m) const {
  Operands operands = example_;
  if (m == rows_) return operands;
  for (std::size_t index = 0; index < operands.inputs.size(); ++index) {
    auto* input = std::get_if<Tensor>(&operands.inputs[index]);
    if (input != nullptr && !scale(*input, dims_of_inputs_[index], rows_, m)) return std::nullopt;
  }
  return operands;
}

}  // namespace epifuse::aot
