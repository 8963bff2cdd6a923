// The language's casts, on the host. Floats round to nearest even, by way of float32 as in PyTorch. Casts to fp8 and
// from float to integer saturate; NaN stays NaN, or becomes the integer 0. Integers wrap. Only zero is false.
#pragma once

#include <cstdint>

#include "epifuse/tensor.h"

namespace epifuse {

/// Evenly spaced elements. The stride counts elements, and may be zero or negative.
template <class Void>
struct Elements {
  Void* data = nullptr;
  DType dtype = DType::Float32;
  std::int64_t stride = 1;
};

void convert(Elements<const void> from, Elements<void> to, std::int64_t count);

/// Reads one element, as the alternative that suits `dtype`.
Number load_number(const void* element, DType dtype);
void store_number(void* element, DType dtype, const Number& value);

/// `value` converted to `dtype`, as the alternative that suits it.
Number cast(const Number& value, DType dtype);

}  // namespace epifuse
