// Views of arrays, with the meanings of the Graph's nodes. None copies but a reshape that strides cannot express.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/array.h"

namespace epifuse::cpu {

Array reshape(Array array, const Shape& shape);
Array expand(Array array, const Shape& shape);
Array permute(const Array& array, const std::vector<int>& dims);
Array slice(Array array, int dim, std::int64_t start, std::int64_t step, std::int64_t size);

}  // namespace epifuse::cpu
