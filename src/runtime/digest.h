// Hashes that name cache entries and check them.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>

namespace epifuse {

constexpr std::size_t kDigestLength = 32;

/// 128 bits in hexadecimal. Where one part ends and the next begins counts too.
std::string digest(std::initializer_list<std::string_view> parts);

}  // namespace epifuse
