// The C code that every export shares.
#pragma once

#include <string_view>

namespace epifuse::aot {

/// It follows the definitions of EFX_SLOTS, EFX_CAPABILITY, EFX_MOST_SHARED_BYTES and the EFX_ERROR codes.
/// It is C99 with GNU extensions.
std::string_view c_support();

}  // namespace epifuse::aot
