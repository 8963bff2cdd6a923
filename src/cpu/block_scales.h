// What block scales mean.
#pragma once

#include "cpu/array.h"

namespace epifuse::cpu {

/// An operand, [groups..., lines, K], times its scales, in float32. See BlockScales.
Array dequantise(const Array& operand, const Array& scales);

}  // namespace epifuse::cpu
