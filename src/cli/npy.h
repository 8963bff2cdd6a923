// NumPy's .npy format.
#pragma once

#include <istream>
#include <string>

#include "cli/stored_tensor.h"

namespace epifuse::cli {

/// Reads versions 1.0 to 3.0. Throws an InputError unless the header is sound and agrees with the file's length.
StoredTensor read_npy_header(std::istream& file);

/// `dtype` if NumPy has it, or else float32, which holds every value of those that it lacks.
DType npy_type(DType dtype);

/// What precedes the elements of a contiguous tensor whose type is an `npy_type`.
std::string npy_header(DType dtype, const Shape& shape);

}  // namespace epifuse::cli
