// Text to tokens. All of Python's tokens are known, so that a decorator or an annotation may hold anything.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "lang/source.h"

namespace epifuse {

enum class TokenKind : std::uint8_t { Name, Keyword, Number, String, Symbol, Newline, End };

struct Token {
  TokenKind kind = TokenKind::End;
  /// A view of the Source; of a string, what stands between the quotes.
  std::string_view text;
  Location location;
  /// The indentation of the token's statement, with a tab stop every 8 columns.
  int indent = 0;
};

/// Brackets are balanced and within the nesting limit. Each statement line ends in a Newline, and the text in an End.
std::vector<Token> tokenize(const Source& source);

/// Reads tokens in order, for the parsers.
class TokenStream {
 public:
  explicit TokenStream(const Source& source) : source_(source), tokens_(tokenize(source)) {}

  [[nodiscard]] const Token& peek(std::size_t ahead = 0) const;
  /// Whether that token is this symbol or keyword.
  [[nodiscard]] bool at(std::string_view text, std::size_t ahead = 0) const;
  const Token& take();
  bool accept(std::string_view text);
  void expect(std::string_view text);
  const Token& expect_name();
  /// Says that `wanted` was due where the next token stands.
  [[noreturn]] void unexpected(std::string_view wanted) const;

 private:
  const Source& source_;
  std::vector<Token> tokens_;
  std::size_t next_ = 0;
};

}  // namespace epifuse
