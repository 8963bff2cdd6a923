#include "lang/unicode.h"

#include <algorithm>
#include <array>
#include <utility>

namespace epifuse {

Character decode_utf8(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {lead, 1, true};
  const std::size_t bytes = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (lead < 0xC0 || lead > 0xF4 || text.size() < bytes) return {};
  char32_t code = lead & (0x7FU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    const auto byte = static_cast<unsigned char>(next);
    if ((byte & 0xC0U) != 0x80) return {};
    code = code << 6U | (byte & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kLeastOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < kLeastOfLength.at(bytes) || code > 0x10FFFF || surrogate) return {};
  return {code, bytes, true};
}

bool is_name_character(char32_t code) {
  const auto within = [code](std::pair<char32_t, char32_t> range) {
    return code >= range.first && code <= range.second;
  };
  if (code < 0x80) return within({'a', 'z'}) || within({'A', 'Z'}) || within({'0', '9'}) || code == '_';
  constexpr std::array<std::pair<char32_t, char32_t>, 12> kSigns = {{
      {0x80, 0xA9},  // Latin-1's controls and signs, around its ordinals and its micro
      {0xAB, 0xB4},
      {0xB6, 0xB9},
      {0xBB, 0xBF},
      {0xD7, 0xD7},
      {0xF7, 0xF7},
      {0x2000, 0x206F},  // spaces, dashes and curly quotes
      {0x2190, 0x2BFF},  // arrows and mathematical operators
      {0x3000, 0x3004},  // the ideographic space and stops
      {0xFEFF, 0xFF0F},  // a stray byte-order mark and full-width punctuation
      {0xFFF0, 0xFFFF},
      {0x1F000, 0x1FAFF},  // pictures
  }};
  return std::ranges::none_of(kSigns, within);
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  std::string result = "'";
  while (!text.empty() && result.size() < kLongest) {
    const Character character = decode_utf8(text);
    result += character.valid && character.code >= ' ' ? text.substr(0, character.bytes) : "?";
    text.remove_prefix(character.bytes);
  }
  return result + (text.empty() ? "'" : "...'");
}

}  // namespace epifuse
