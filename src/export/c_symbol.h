// The names that generated C may define.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace epifuse::aot {

/// ASCII letters, digits and underscores, with no digit first.
bool is_plain_name(std::string_view name);

std::string in_capitals(std::string text);

enum class SourceKind : std::uint8_t { Export, Cutlass };

/// Throws an OperandError unless `name` can be the entry's in any program that uses such a source.
void check_symbol(const std::string& name, SourceKind kind);

}  // namespace epifuse::aot
