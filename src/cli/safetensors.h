// The safetensors format.
#pragma once

#include <istream>
#include <optional>
#include <span>
#include <string>

#include "cli/stored_tensor.h"
#include "epifuse/program.h"

namespace epifuse::cli {

/// Finds `key`, or with none the file's only tensor. Throws an InputError unless the header is sound and its tensors
/// cover the rest of the file exactly.
StoredTensor read_safetensors_header(std::istream& file, const std::optional<std::string>& key);

/// What precedes the elements of these contiguous tensors, which follow in this order with no gaps.
std::string safetensors_header(std::span<const OutputType> tensors);

}  // namespace epifuse::cli
