// The matrix product on the host.
#pragma once

#include "cpu/array.h"
#include "ir/product.h"

namespace epifuse::cpu {

/// [batch..., M, K] by [batch..., K, N], in float32, or in int32 for int8 operands. The bits do not depend on the
/// number of cores.
Array multiply(const Tensor& a, const Tensor& b);

/// The same in groups, as `axis` says. `ends` never decrease, and stay inside that axis.
Array multiply_groups(const Array& a, const Array& b, Ragged axis, const Shape& ends);

}  // namespace epifuse::cpu
