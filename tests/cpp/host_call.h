// Runs programs on float32 tensors that live in vectors.
#pragma once

#include <deque>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "cpu/array.h"
#include "epifuse/program.h"
#include "ir/types.h"

namespace epifuse {

/// Owns the operands and the outputs of one test.
class HostMemory : public Allocator {
 public:
  template <class T = float>
  Tensor tensor(const Shape& shape, std::vector<T> values, DType dtype = DType::Float32) {
    const Tensor given{values.data(), dtype, shape, contiguous_strides(shape)};
    return arrays_.emplace_back(cpu::copy_as(given, dtype));
  }

  Tensor full(const Shape& shape, float value) { return tensor(shape, std::vector(element_count(shape), value)); }

  /// 0, 1, 2 and on.
  Tensor counting(const Shape& shape) {
    std::vector<float> values(element_count(shape));
    std::iota(values.begin(), values.end(), 0.0F);
    return tensor(shape, std::move(values));
  }

  void* output(std::size_t /*index*/, const OutputType& type) override {
    return arrays_.emplace_back(cpu::allocate(type.dtype, type.shape)).data;
  }

  void* workspace(std::size_t bytes) override { return output(0, {"", DType::UInt8, {std::int64_t(bytes)}}); }

 private:
  std::deque<cpu::Array> arrays_;
};

inline std::vector<double> values_of(const Tensor& tensor) {
  std::vector<double> values(element_count(tensor.shape));
  cpu::copy(tensor, {values.data(), DType::Float64, tensor.shape, contiguous_strides(tensor.shape)});
  return values;
}

inline Tensor view_of(const Tensor& tensor, std::int64_t offset, const Shape& shape, const Shape& strides) {
  return {cpu::element_at(tensor, offset), tensor.dtype, shape, strides};
}

inline Program returning(const std::string& expression, const std::string& parameters = "",
                         const Options& options = {}) {
  return Program("def f(accum, " + parameters + "):\n  return " + expression, options);
}

}  // namespace epifuse
