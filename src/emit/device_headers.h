// The text of kernels/, which is built into the library.
#pragma once

#include <string>
#include <string_view>

namespace epifuse {

/// `source` with each `#include "NAME.cuh"` replaced by that header, the first time that it is named.
std::string inline_device_headers(std::string_view source);

}  // namespace epifuse
