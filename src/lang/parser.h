// Text to syntax tree.
#pragma once

#include <string_view>

#include "lang/syntax.h"

namespace epifuse {

/// Reads one Python function and what stands above it. Throws a ProgramError for whatever the language lacks.
Function parse(std::string_view text);

}  // namespace epifuse
