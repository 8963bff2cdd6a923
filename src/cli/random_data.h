// The data of a spec. It depends on the seed alone, whatever the machine and its number of cores.
#pragma once

#include <cstdint>

#include "epifuse/tensor.h"

namespace epifuse::cli {

/// Floats are close to standard normal, signed integers run from -8 to 7, uint8 from 0 to 15, and half of the bools
/// are true.
void fill_random(void* data, DType dtype, std::int64_t count, std::uint64_t seed);

}  // namespace epifuse::cli
