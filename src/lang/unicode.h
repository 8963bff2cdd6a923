// As much of Unicode as reading a program needs.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace epifuse {

struct Character {
  char32_t code = 0;
  std::size_t bytes = 1;
  bool valid = false;
};

/// The first character of `text`, which is not empty. A malformed one is one byte long.
Character decode_utf8(std::string_view text);

/// Whether a name may hold it. Outside ASCII, all is allowed but the spaces, signs and punctuation that a paste brings.
bool is_name_character(char32_t code);

/// A name or a string of the user's, fit for a message: in quotes, printable, valid and cut short if long.
std::string in_quotes(std::string_view text);

}  // namespace epifuse
