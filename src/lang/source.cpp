#include "lang/source.h"

#include <fmt/format.h>

#include <algorithm>

#include "epifuse/error.h"
#include "lang/unicode.h"

namespace epifuse {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
// A longer line is quoted in part, around the caret.
constexpr int kQuotedColumns = 120;

std::string_view line_of(std::string_view text, int number) {
  for (int line = 1; line < number && !text.empty(); ++line) text.remove_prefix(text.find('\n') + 1);
  return text.substr(0, text.find('\n'));
}

}  // namespace

Source::Source(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  text_.reserve(text.size() + 1);
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at, 2) == "\r\n") continue;
    text_ += text[at] == '\r' ? '\n' : text[at];
  }
  if (!text_.ends_with('\n')) text_ += '\n';
}

std::string Source::report(Location where, std::string_view reason, std::string_view remedy) const {
  std::string_view rest = line_of(text_, where.line);
  const int first = where.column > kQuotedColumns ? where.column - kQuotedColumns / 2 : 1;
  std::string quote = first > 1 ? "..." : "";
  const int caret = static_cast<int>(quote.size()) + std::max(where.column - first, 0);
  // The message must be valid UTF-8 with no control characters, whatever the text holds.
  for (int column = 1; !rest.empty() && column < first + kQuotedColumns; ++column) {
    const Character character = decode_utf8(rest);
    const bool printable = character.valid && character.code >= ' ' && character.code != 0x7F;
    if (column >= first) quote += printable ? rest.substr(0, character.bytes) : character.code == '\t' ? " " : "?";
    rest.remove_prefix(character.bytes);
  }
  if (!rest.empty()) quote += "...";
  return fmt::format("line {}, column {}: {}\n  {}\n  {:>{}}{}{}", where.line, where.column, reason, quote, '^',
                     caret + 1, remedy.empty() ? "" : "\n", remedy);
}

void Source::fail(Location where, std::string_view reason, std::string_view remedy) const {
  throw ProgramError(report(where, reason, remedy), where.line, where.column);
}

}  // namespace epifuse
