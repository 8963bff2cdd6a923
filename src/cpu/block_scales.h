// Products with block scales.
#pragma once

#include <optional>

#include "cpu/array.h"

namespace epifuse::cpu {

/// Each block of K is summed by itself, and then scaled: see BlockScales. With `ends`, the rows are in groups.
Array multiply_blocks(const Array& a, const Array& b, const Array& a_scales, const Array& b_scales,
                      const std::optional<Shape>& ends);

}  // namespace epifuse::cpu
