#include "cpu/array.h"

#include <cstddef>
#include <new>
#include <utility>

#include "cpu/parallel.h"
#include "ir/types.h"

namespace epifuse::cpu {

Array allocate(DType dtype, const Shape& shape) {
  std::size_t bytes = bytes_of(dtype);
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
  }
  std::shared_ptr<void> owner(::operator new(bytes), [](void* memory) { ::operator delete(memory); });
  return {{owner.get(), dtype, shape, contiguous_strides(shape)}, std::move(owner)};
}

void copy(const Tensor& from, const Tensor& to) {
  const Walk walk({&from, &to});
  parallel_for(walk.size(), kGrain, [&](std::int64_t begin, std::int64_t end) {
    walk.for_each_run(begin, end, [&](const Walk::Offsets& offsets, std::int64_t count) {
      convert(walk.source(0, offsets), walk.target(1, offsets), count);
    });
  });
}

Array copy_as(const Tensor& from, DType dtype) {
  Array result = allocate(dtype, from.shape);
  copy(from, result);
  return result;
}

void* element_at(const Tensor& tensor, std::int64_t offset) {
  return static_cast<std::byte*>(tensor.data) + offset * bytes_of(tensor.dtype);
}

Walk::Walk(std::vector<const Tensor*> tensors)
    : tensors_(std::move(tensors)), size_(element_count(tensors_[0]->shape)) {
  const Shape& shape = tensors_[0]->shape;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    Dim outer{shape[dim]};
    bool merges = !dims_.empty();
    for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      outer.strides.at(tensor) = tensors_[tensor]->strides[dim];
      merges = merges && outer.strides[tensor] == dims_.back().strides[tensor] * dims_.back().size;
    }
    if (merges) {
      dims_.back().size *= outer.size;
    } else {
      dims_.push_back(outer);
    }
  }
  if (dims_.empty()) dims_.emplace_back();
}

Walk::Offsets Walk::offsets_of(std::int64_t element) const {
  Offsets offsets{};
  for (const Dim& dim : dims_) {
    const std::int64_t index = element % dim.size;
    element /= dim.size;
    for (int tensor = 0; tensor < kMostTensors; ++tensor) offsets[tensor] += index * dim.strides[tensor];
  }
  return offsets;
}

Elements<void> Walk::target(std::size_t tensor, const Offsets& offsets) const {
  return {element_at(*tensors_[tensor], offsets[tensor]), tensors_[tensor]->dtype, dims_[0].strides[tensor]};
}

Elements<const void> Walk::source(std::size_t tensor, const Offsets& offsets) const {
  const Elements<void> run = target(tensor, offsets);
  return {run.data, run.dtype, run.stride};
}

}  // namespace epifuse::cpu
