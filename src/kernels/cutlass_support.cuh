// What every CUTLASS kernel shares. CUTLASS's headers and `epifuse_tensor` are declared before it.
#ifndef EPIFUSE_CUTLASS_SUPPORT_CUH
#define EPIFUSE_CUTLASS_SUPPORT_CUH

#include "cutlass_names.cuh"
#include "math.cuh"

namespace epifuse::device {

/// Values pass between visitors as float, which holds a bool or a narrow integer exactly.
template <class T>
using Carried = cute::conditional_t<sizeof(T) >= sizeof(float), T, float>;

/// Makes a functor of `Function::apply`, for fragments and for the single values of a reduction.
template <class Function>
struct Elementwise {
  template <class T, int kCount, class... Rest>
  EPIFUSE_DEVICE auto operator()(const cutlass::Array<T, kCount>& first, const Rest&... rest) const {
    cutlass::Array<Carried<decltype(Function::apply(first[0], rest[0]...))>, kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result[i] = Function::apply(first[i], rest[i]...);
    return result;
  }

  EPIFUSE_DEVICE float operator()(float x, float y) const { return Function::apply(x, y); }
};

/// One step of logsumexp. Hundreds follow one another, so it takes the slower and closer functions.
template <class T>
struct LogAddExp : Elementwise<LogAddExp<T>> {
  EPIFUSE_DEVICE static float apply(float x, float y) {
    const float gap = x == y ? 0 : abs(x - y);  // Equal infinities are no distance apart.
    return maximum(x, y) + ::log1pf(::expf(-gap));
  }
};

template <class T>
__host__ __device__ T* pointer(const epifuse_tensor& tensor) {
  return static_cast<T*>(tensor.data);
}

template <class Stride>
Stride strides(const epifuse_tensor& tensor) {
  Stride stride{};
  cute::for_each(cute::make_seq<3>{}, [&](auto axis) {
    constexpr int kAxis = decltype(axis)::value;
    if constexpr (!cute::is_static_v<cute::tuple_element_t<kAxis, Stride>>) {
      cute::get<kAxis>(stride) = tensor.strides[kAxis];
    }
  });
  return stride;
}

/// Whether a tensor of these sizes has the strides that `Stride` fixes, and the alignment that moving it needs.
template <class T, class Stride, bool kByTma>
bool fits(const epifuse_tensor& tensor, int64_t rows, int64_t columns) {
  constexpr int64_t kUnit = kByTma ? 16 / sizeof(T) : 1;
  const int64_t sizes[] = {rows, columns, 0};
  bool good = tensor.data != nullptr && reinterpret_cast<uintptr_t>(tensor.data) % (kUnit * sizeof(T)) == 0;
  cute::for_each(cute::make_seq<3>{}, [&](auto axis) {
    constexpr int kAxis = decltype(axis)::value;
    using Fixed = cute::tuple_element_t<kAxis, Stride>;
    const int64_t stride = tensor.strides[kAxis];
    if constexpr (cute::is_static_v<Fixed>) {
      good = good && (sizes[kAxis] == 1 || stride == Fixed::value) && sizes[kAxis] % kUnit == 0;
    } else {
      good = good && stride % kUnit == 0 && (!kByTma || stride >= 0);
    }
  });
  return good;
}

/// Whether an output has an element for each step along an axis, or just one if the kernel reduces that axis.
inline bool spans(int64_t stride, int64_t size, bool is_reduced) { return size == 1 || (stride == 0) == is_reduced; }

template <class T>
EPIFUSE_DEVICE T& element(const epifuse_tensor& tensor, int64_t m, int64_t n, int64_t batch) {
  return pointer<T>(tensor)[m * tensor.strides[0] + n * tensor.strides[1] + batch * tensor.strides[2]];
}

inline constexpr int kFinishThreads = 256;

/// Reduces a vector in a fixed order. Every thread of the block calls it, and gets the result.
template <template <class> class Function>
EPIFUSE_DEVICE float fold(const float* values, int64_t count, float identity) {
  __shared__ float partials[kFinishThreads];
  const Function<float> combine;
  float mine = identity;
  for (int64_t i = threadIdx.x; i < count; i += kFinishThreads) mine = combine(mine, values[i]);
  __syncthreads();  // An earlier fold's result has been read.
  partials[threadIdx.x] = mine;
  for (unsigned half = kFinishThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partials[threadIdx.x] = combine(partials[threadIdx.x], partials[threadIdx.x + half]);
  }
  __syncthreads();
  return partials[0];
}

}  // namespace epifuse::device

#endif
