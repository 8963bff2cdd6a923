// Whether an output may take an input's memory.
#pragma once

#include "ir/product.h"
#include "lower/cells.h"

namespace epifuse {

/// Whether each element of `input` is read only by the thread that writes the same element of `output`, or by an
/// earlier kernel.
bool can_run_in_place(const Product& product, const Cells& cells, int input, int output);

}  // namespace epifuse
