// The top-level statements of any Python script, and the names that each reads and binds. It works on tokens, so a
// script may hold syntax that the language lacks.
#pragma once

#include <initializer_list>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "lang/lexer.h"

namespace epifuse::cli {

using Names = std::set<std::string_view>;
/// Some tokens; a whole logical line ends in its Newline.
using Line = std::span<const Token>;

/// Whether the token is this name, keyword or symbol.
bool is(const Token& token, std::string_view text);
bool is_any(const Token& token, std::initializer_list<std::string_view> texts);

/// How many brackets are open before each token.
std::vector<int> depths_of(Line line);

/// The pieces between those `separator`s that no bracket encloses. Empty pieces are dropped.
std::vector<Line> split_at(Line tokens, std::string_view separator);

/// The tokens inside the bracket that `tokens` starts with.
Line inside_brackets(Line tokens);

/// A statement at the top level, with its decorators and its body.
struct TopStatement {
  std::vector<Line> decorators;
  std::vector<Line> lines;
  // These three are of the script's own scope.
  Names read;
  Names bound;
  /// As in `sizes[0] = 1` and `sizes.append(1)`.
  Names changed;
  /// A function's parameters and variables.
  Names locals;

  [[nodiscard]] bool starts_with(std::string_view word) const { return is(lines[0][0], word); }
  /// Empty unless it is a `def`.
  [[nodiscard]] std::string_view function_name() const { return starts_with("def") ? lines[0][1].text : ""; }
};

/// All but those under `if __name__ == "__main__":`, which importing the script would not run.
std::vector<TopStatement> split_statements(std::span<const Token> tokens);

}  // namespace epifuse::cli
