// Whether strided tensors share memory. The answers are exact, so interleaved slices of one buffer are apart.
#pragma once

#include <cstdint>

#include "epifuse/tensor.h"

namespace epifuse {

/// The question is NP-hard, so the search gives up on strides that no slicing or permuting of a buffer yields.
enum class Overlap : std::uint8_t { No, Yes, TooHard };

/// Whether a byte belongs to both. It allocates nothing when their address ranges are apart.
Overlap overlap(const Tensor& first, const Tensor& second);

/// Whether two indices name one element.
Overlap self_overlap(const Tensor& tensor);

/// Whether the two start at one address and are made of the same elements, in whatever order.
bool same_elements(const Tensor& first, const Tensor& second);

}  // namespace epifuse
