#include "cli/script_statements.h"

#include <algorithm>
#include <utility>

namespace epifuse::cli {
namespace {

bool is_assignment(const Token& token) {
  return token.kind == TokenKind::Symbol && token.text.ends_with('=') && !is_any(token, {"==", "!=", "<=", ">="});
}

/// What some lines do with names.
struct NameUses {
  Names read;
  Names bound;
  Names changed;
  /// A default reads the outer scope, even where a parameter has the same name.
  Names in_defaults;

  void add(Line line) {
    if (is_any(line[0], {"import", "from"})) return add_import(line);
    const std::vector<int> depths = depths_of(line);
    // Targets stand before the last assignment that no bracket encloses, or between `for` and `in`.
    std::size_t targets_end = 0;
    for (std::size_t at = 0; at < line.size(); ++at) {
      if (depths[at] == 0 && is_assignment(line[at])) targets_end = at;
    }
    bool in_loop_targets = false;
    bool in_lambda = false;
    for (std::size_t at = 0; at < line.size(); ++at) {
      const Token& token = line[at];
      if (is_any(token, {"for", "in"})) in_loop_targets = is(token, "for");
      if (is_any(token, {"lambda", ":"})) in_lambda = is(token, "lambda");
      if (token.kind != TokenKind::Name || (at > 0 && is(line[at - 1], "."))) continue;
      const Token& next = line[at + 1];
      const bool is_whole = !is_any(next, {".", "[", "("});
      if (at == 0 && is_any(next, {".", "["})) changed.insert(token.text);
      if ((at < targets_end && is_whole) || in_loop_targets || in_lambda || is(next, ":=") ||
          (at > 0 && is_any(line[at - 1], {"as", "def", "class", "del"}))) {
        bound.insert(token.text);
      } else if (!is(next, "=")) {  // which would make it a keyword argument
        read.insert(token.text);
      }
    }
  }

  /// The line `def name(parameters) -> annotation: body`. Annotations are never evaluated.
  void add_signature(Line line) {
    const std::vector<int> depths = depths_of(line);
    bool in_default = false;
    for (std::size_t at = 2; at < line.size(); ++at) {
      const Token& token = line[at];
      if (depths[at] == 0 && is(token, ":")) return add(line.subspan(at + 1));
      if (depths[at] == 1 && is_any(token, {"=", ",", ")"})) in_default = is(token, "=");
      if (token.kind != TokenKind::Name || is(line[at - 1], ".")) continue;
      if (in_default) in_defaults.insert(token.text);
      if (!in_default && depths[at] == 1 && is_any(line[at - 1], {"(", ",", "*", "**"})) bound.insert(token.text);
    }
  }

 private:
  void add_import(Line line) {
    const auto keyword = std::ranges::find_if(line, [](const Token& token) { return is(token, "import"); });
    for (auto at = keyword; at != line.end(); ++at) {
      const bool starts_item = at != keyword && is_any(at[-1], {"import", ",", "(", "as"});
      if (starts_item && (at->kind == TokenKind::Name || is(*at, "*"))) bound.insert(at->text);
    }
  }
};

bool is_main_guard(const TopStatement& statement) {
  return statement.starts_with("if") &&
         std::ranges::any_of(statement.lines[0], [](const Token& token) { return is(token, "__name__"); });
}

void find_names(TopStatement& statement) {
  NameUses uses;
  for (const Line line : statement.lines) is(line[0], "def") ? uses.add_signature(line) : uses.add(line);
  statement.read = uses.read;
  if (!statement.starts_with("def") && !statement.starts_with("class")) {
    statement.bound = uses.bound;
    statement.changed = uses.changed;
    return;
  }
  statement.locals = uses.bound;
  for (const std::string_view local : uses.bound) statement.read.erase(local);
  statement.read.insert(uses.in_defaults.begin(), uses.in_defaults.end());
  statement.bound = {statement.lines[0][1].text};
  for (const Line line : statement.lines) {
    if (!is(line[0], "global")) continue;
    for (const Token& name : line) statement.bound.insert(name.text);
  }
}

}  // namespace

bool is(const Token& token, std::string_view text) { return token.kind != TokenKind::String && token.text == text; }

bool is_any(const Token& token, std::initializer_list<std::string_view> texts) {
  return std::ranges::any_of(texts, [&](std::string_view text) { return is(token, text); });
}

std::vector<int> depths_of(Line line) {
  std::vector<int> depths = {0};
  for (const Token& token : line) {
    depths.push_back(depths.back() + (is_any(token, {"(", "[", "{"}) ? 1 : 0) -
                     (is_any(token, {")", "]", "}"}) ? 1 : 0));
  }
  return depths;
}

std::vector<Line> split_at(Line tokens, std::string_view separator) {
  const std::vector<int> depths = depths_of(tokens);
  std::vector<Line> pieces;
  std::size_t start = 0;
  for (std::size_t at = 0; at <= tokens.size(); ++at) {
    if (at < tokens.size() && (depths[at] > 0 || !is(tokens[at], separator))) continue;
    if (at > start) pieces.push_back(tokens.subspan(start, at - start));
    start = at + 1;
  }
  return pieces;
}

Line inside_brackets(Line tokens) {
  std::size_t end = 1;
  for (int depth = 1; end < tokens.size(); ++end) {
    depth += (is_any(tokens[end], {"(", "[", "{"}) ? 1 : 0) - (is_any(tokens[end], {")", "]", "}"}) ? 1 : 0);
    if (depth == 0) break;
  }
  return tokens.subspan(1, end - 1);
}

std::vector<TopStatement> split_statements(std::span<const Token> tokens) {
  std::vector<TopStatement> statements;
  std::vector<Line> decorators;
  for (auto begin = tokens.begin(); begin->kind != TokenKind::End;) {
    const auto end = std::ranges::find(begin, tokens.end(), TokenKind::Newline, &Token::kind) + 1;
    const Line line(std::exchange(begin, end), end);
    const bool continues = line[0].indent > tokens[0].indent || is_any(line[0], {"else", "elif", "except", "finally"});
    if (continues && !statements.empty()) {
      statements.back().lines.push_back(line);
    } else if (is(line[0], "@")) {
      decorators.push_back(line);
    } else {
      statements.push_back({std::exchange(decorators, {}), {line}});
    }
  }
  std::erase_if(statements, is_main_guard);
  for (TopStatement& statement : statements) find_names(statement);
  return statements;
}

}  // namespace epifuse::cli
