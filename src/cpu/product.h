// The matrix product on the host.
#pragma once

#include "cpu/array.h"
#include "ir/problem.h"

namespace epifuse::cpu {

/// [batch..., M, N] in float32, or in int32 for int8 operands. The bits do not depend on the number of cores.
Array multiply(const Product& product);

}  // namespace epifuse::cpu
