#include "lang/lexer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "lang/limits.h"
#include "lang/unicode.h"

namespace epifuse {
namespace {

constexpr auto kKeywords = std::to_array<std::string_view>(
    {"False", "None",     "True",  "and",    "as",   "assert", "async",  "await",    "break",
     "class", "continue", "def",   "del",    "elif", "else",   "except", "finally",  "for",
     "from",  "global",   "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",
     "or",    "pass",     "raise", "return", "try",  "while",  "with",   "yield"});

// Longest first, since the first that matches is taken.
constexpr auto kLongSymbols =
    std::to_array<std::string_view>({"**=", "//=", ">>=", "<<=", "...", "**", "//", "<<", ">>", "<=", ">=", "==",
                                     "!=",  "->",  ":=",  "+=",  "-=",  "*=", "/=", "%=", "&=", "|=", "^=", "@="});
constexpr std::string_view kShortSymbols = "+-*/%@&|^~<>=()[]{},:;.";
constexpr std::string_view kOpeners = "([{";
constexpr std::string_view kClosers = ")]}";
constexpr int kTabStop = 8;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_quote(char c) { return c == '"' || c == '\''; }

class Lexer {
 public:
  explicit Lexer(const Source& source) : source_(source), rest_(source.text()) {}

  std::vector<Token> run() {
    read_indent();
    while (!rest_.empty()) read_token();
    if (!open_.empty())
      source_.fail(open_.back().location, fmt::format("this '{}' is never closed", open_.back().text));
    end_line();
    tokens_.push_back({.location = tokens_.empty() ? Location{} : tokens_.back().location});
    return std::move(tokens_);
  }

 private:
  [[nodiscard]] char peek(std::size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\n'; }

  void skip(std::size_t bytes) {
    for (std::string_view passed = rest_.substr(0, bytes); !passed.empty();) {
      here_ = passed.front() == '\n' ? Location{here_.line + 1, 1} : Location{here_.line, here_.column + 1};
      passed.remove_prefix(decode_utf8(passed).bytes);
    }
    rest_.remove_prefix(bytes);
  }

  void push(TokenKind kind, std::size_t bytes) {
    tokens_.push_back({kind, rest_.substr(0, bytes), here_, indent_});
    skip(bytes);
  }

  void end_line() {
    if (!tokens_.empty() && tokens_.back().kind != TokenKind::Newline) push(TokenKind::Newline, 0);
  }

  void read_indent() {
    for (indent_ = 0; peek() == ' ' || peek() == '\t'; skip(1))
      indent_ += peek() == ' ' ? 1 : kTabStop - indent_ % kTabStop;
  }

  void read_token() {
    const char first = peek();
    if (first == ' ' || first == '\t' || first == '\f') return skip(1);
    if (first == '#') return skip(rest_.find('\n'));
    if (first == '\n') return read_line_end();
    if (first == '\\') return read_continuation();
    if (is_quote(first)) return read_string();
    if (is_digit(first) || (first == '.' && is_digit(peek(1)))) return read_number();
    if (const std::size_t bytes = name_bytes(); bytes > 0) return read_name(bytes);
    read_symbol();
  }

  void read_line_end() {
    if (!open_.empty()) return skip(1);
    end_line();
    skip(1);
    read_indent();
  }

  void read_continuation() {
    const std::size_t end = rest_.find_first_not_of(" \t", 1);
    if (peek(end) != '\n') source_.fail(here_, "a backslash must be the last thing on its line");
    skip(end + 1);
  }

  [[nodiscard]] std::size_t name_bytes() const {
    std::size_t bytes = 0;
    // The text ends in a newline, which stops the loop.
    for (Character c = decode_utf8(rest_); c.valid && is_name_character(c.code); c = decode_utf8(rest_.substr(bytes))) {
      bytes += c.bytes;
    }
    return bytes;
  }

  void read_name(std::size_t bytes) {
    const std::string_view name = rest_.substr(0, bytes);
    const bool is_string_prefix = bytes <= 2 && name.find_first_not_of("rRbBuUfF") == std::string_view::npos;
    if (is_string_prefix && is_quote(peek(bytes))) return skip(bytes);
    push(std::ranges::count(kKeywords, name) > 0 ? TokenKind::Keyword : TokenKind::Name, bytes);
  }

  // Takes all that could belong to the literal; the parser says whether it is one.
  void read_number() {
    const bool decimal = peek(1) != 'x' && peek(1) != 'X';
    std::size_t bytes = 1;
    for (;; ++bytes) {
      const char c = peek(bytes);
      const bool exponent_sign =
          decimal && (c == '+' || c == '-') && (rest_[bytes - 1] == 'e' || rest_[bytes - 1] == 'E');
      const auto code = static_cast<unsigned char>(c);
      if (!exponent_sign && c != '.' && (code >= 0x80 || !is_name_character(code))) break;
    }
    push(TokenKind::Number, bytes);
  }

  void read_string() {
    const Location start = here_;
    const std::string_view quote = rest_.substr(0, peek(1) == peek() && peek(2) == peek() ? 3 : 1);
    std::size_t end = quote.size();
    while (end < rest_.size() && !rest_.substr(end).starts_with(quote) && (quote.size() == 3 || rest_[end] != '\n')) {
      end += rest_[end] == '\\' ? 2 : 1;
    }
    if (end >= rest_.size() || rest_[end] == '\n') source_.fail(start, "this string is never closed");
    tokens_.push_back({TokenKind::String, rest_.substr(quote.size(), end - quote.size()), start, indent_});
    skip(end + quote.size());
  }

  void read_symbol() {
    for (const std::string_view symbol : kLongSymbols) {
      if (rest_.starts_with(symbol)) return push(TokenKind::Symbol, symbol.size());
    }
    if (kShortSymbols.find(peek()) == std::string_view::npos) refuse_character();
    push(TokenKind::Symbol, 1);
    match_brackets(tokens_.back());
  }

  void match_brackets(const Token& token) {
    if (kOpeners.find(token.text) != std::string_view::npos) {
      open_.push_back(token);
      if (open_.size() <= kMaxNesting) return;
      source_.fail(token.location, fmt::format("brackets are nested deeper than the limit of {}", kMaxNesting),
                   "Give the inner expressions names, on lines of their own.");
    }
    const std::size_t closer = kClosers.find(token.text);
    if (closer == std::string_view::npos) return;
    if (open_.empty()) source_.fail(token.location, fmt::format("this '{}' closes nothing", token.text));
    if (open_.back().text.front() != kOpeners[closer]) {
      source_.fail(token.location, fmt::format("this '{}' does not match the '{}' on line {}", token.text,
                                               open_.back().text, open_.back().location.line));
    }
    open_.pop_back();
  }

  [[noreturn]] void refuse_character() const {
    const Character c = decode_utf8(rest_);
    if (!c.valid || c.code == 0) source_.fail(here_, "this is not UTF-8 text", "Save the program as UTF-8.");
    source_.fail(here_, fmt::format("the character U+{:04X} has no meaning here", static_cast<std::uint32_t>(c.code)),
                 c.code < 0x80 ? "" : "If it came with a paste, type the ASCII sign or space that it stands for.");
  }

  const Source& source_;
  std::string_view rest_;
  Location here_;
  int indent_ = 0;
  std::vector<Token> open_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(const Source& source) { return Lexer(source).run(); }

const Token& TokenStream::peek(std::size_t ahead) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }

bool TokenStream::at(std::string_view text, std::size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == TokenKind::Symbol || token.kind == TokenKind::Keyword) && token.text == text;
}

const Token& TokenStream::take() {
  const Token& token = peek();
  ++next_;
  return token;
}

bool TokenStream::accept(std::string_view text) {
  if (!at(text)) return false;
  take();
  return true;
}

void TokenStream::expect(std::string_view text) {
  if (!accept(text)) unexpected(fmt::format("'{}'", text));
}

const Token& TokenStream::expect_name() {
  if (peek().kind != TokenKind::Name) unexpected("a name");
  return take();
}

void TokenStream::unexpected(std::string_view wanted) const {
  const Token& token = peek();
  const std::string found = token.kind == TokenKind::String ? "a string"
                            : token.text.empty()            ? "the end of the line"
                                                            : in_quotes(token.text);
  source_.fail(token.location, fmt::format("expected {}, but found {}", wanted, found));
}

}  // namespace epifuse
