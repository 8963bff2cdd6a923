// The matrix product on the host.
#pragma once

#include "cpu/array.h"

namespace epifuse::cpu {

/// [batch..., M, K] by [batch..., K, N], in float32, or in int32 for int8 operands. The bits do not depend on the
/// number of cores.
Array multiply(const Tensor& a, const Tensor& b);

}  // namespace epifuse::cpu
