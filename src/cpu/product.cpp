#include "cpu/product.h"

#include <Eigen/Core>
#include <algorithm>
#include <cstddef>

#include "cpu/parallel.h"
#include "cpu/views.h"
#include "ir/types.h"

namespace epifuse::cpu {
namespace {

template <class T>
using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// The side of the blocks that are widened to float32 and multiplied. So many products of int8 add up exactly in it.
constexpr std::int64_t kBlock = 256;
/// Multiply-adds that are worth a thread's start.
constexpr std::int64_t kProductGrain = std::int64_t{1} << 21;

/// Up to kBlock rows and columns of one matrix of a batch.
class Block {
 public:
  Block(const Tensor& tensor, std::int64_t batch, std::int64_t row, std::int64_t column) : tensor_(tensor) {
    const std::size_t rank = tensor.shape.size();
    rows_ = std::min(kBlock, tensor.shape[rank - 2] - row);
    columns_ = std::min(kBlock, tensor.shape[rank - 1] - column);
    row_stride_ = tensor.strides[rank - 2];
    offset_ = row * row_stride_ + column * tensor.strides.back();
    for (std::size_t dim = rank - 2; dim-- > 0;) {
      offset_ += batch % tensor.shape[dim] * tensor.strides[dim];
      batch /= tensor.shape[dim];
    }
  }

  [[nodiscard]] Matrix<double> zeros() const { return Matrix<double>::Zero(rows_, columns_); }

  void load(Matrix<float>& values) const {
    values.resize(rows_, columns_);
    for (std::int64_t row = 0; row < rows_; ++row) {
      convert({start_of(row), tensor_.dtype, tensor_.strides.back()}, {&values(row, 0), DType::Float32}, columns_);
    }
  }

  template <class T>
  void store(const Matrix<T>& values, DType dtype) const {
    for (std::int64_t row = 0; row < rows_; ++row) {
      convert({&values(row, 0), dtype}, {start_of(row), tensor_.dtype, tensor_.strides.back()}, columns_);
    }
  }

 private:
  [[nodiscard]] void* start_of(std::int64_t row) const { return element_at(tensor_, offset_ + row * row_stride_); }

  const Tensor& tensor_;
  std::int64_t offset_;
  std::int64_t row_stride_;
  std::int64_t rows_;
  std::int64_t columns_;
};

void multiply_block(const Tensor& left, const Tensor& right, const Array& result, std::int64_t batch, std::int64_t row,
                    std::int64_t column) {
  const Block block(result, batch, row, column);
  Matrix<double> total = block.zeros();
  Matrix<float> a;
  Matrix<float> b;
  Matrix<float> part;
  for (std::int64_t k = 0; k < left.shape.back(); k += kBlock) {
    Block(left, batch, row, k).load(a);
    Block(right, batch, k, column).load(b);
    part.noalias() = a * b;
    total += part.cast<double>();
  }
  if (is_floating(result.dtype)) {
    block.store(total, DType::Float64);
  } else {
    block.store<std::int64_t>(total.cast<std::int64_t>(), DType::Int64);  // So that it wraps, as tensor cores do.
  }
}

/// `shape` is A's, with any batches that A lacks.
Array allocate_product(const Tensor& a, const Tensor& b, Shape shape) {
  shape.back() = b.shape.back();
  return allocate(a.dtype == DType::Int8 ? DType::Int32 : DType::Float32, shape);
}

void multiply_into(const Array& result, const Tensor& a, const Tensor& b) {
  const std::int64_t m = a.shape.rbegin()[1];
  const std::int64_t n = b.shape.back();
  const std::int64_t batches = element_count({a.shape.begin(), a.shape.end() - 2});
  const std::int64_t down = ceil_div(m, kBlock);
  const std::int64_t across = ceil_div(n, kBlock);
  const std::int64_t block_work = std::min(m, kBlock) * std::min(n, kBlock) * a.shape.back();
  parallel_for(batches * down * across, ceil_div(kProductGrain, block_work + 1),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t at = begin; at < end; ++at) {
                   multiply_block(a, b, result, at / across / down, at / across % down * kBlock, at % across * kBlock);
                 }
               });
}

}  // namespace

Array multiply(const Tensor& a, const Tensor& b) {
  Array result = allocate_product(a, b, a.shape);
  multiply_into(result, a, b);
  return result;
}

Array multiply_groups(const Array& a, const Array& b, Ragged axis, const Shape& ends) {
  Array result = allocate_product(a, b, axis == Ragged::K ? Shape{std::ssize(ends), a.shape[0], a.shape[1]} : a.shape);
  std::int64_t start = 0;
  for (std::int64_t group = 0; group < std::ssize(ends); start = ends[group++]) {
    const auto own = [&](const Array& batches) { return slice(batches, 0, group, 1, 1); };
    const auto cut = [&](const Array& whole, int dim) { return slice(whole, dim, start, 1, ends[group] - start); };
    if (axis == Ragged::Rows) {
      multiply_into(cut(result, 0), cut(a, 0), own(b));
    } else {
      multiply_into(own(result), cut(a, 1), cut(b, 0));
    }
  }
  if (axis == Ragged::Rows) {
    const Array rest = slice(result, 0, start, 1, result.shape[0] - start);
    std::fill_n(static_cast<std::byte*>(rest.data), element_count(rest.shape) * bytes_of(rest.dtype), std::byte{});
  }
  return result;
}

}  // namespace epifuse::cpu
