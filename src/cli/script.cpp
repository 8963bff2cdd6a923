#include "cli/script.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <span>
#include <sstream>
#include <utility>

#include "cli/input_error.h"
#include "lang/lexer.h"

namespace epifuse::cli {
namespace {

using Names = std::set<std::string_view>;
/// A logical line, with its Newline.
using Line = std::span<const Token>;

bool is(const Token& token, std::string_view text) { return token.kind != TokenKind::String && token.text == text; }

bool is_any(const Token& token, std::initializer_list<std::string_view> texts) {
  return std::ranges::any_of(texts, [&](std::string_view text) { return is(token, text); });
}

/// How many brackets are open before each token.
std::vector<int> depths_of(Line line) {
  std::vector<int> depths = {0};
  for (const Token& token : line) {
    depths.push_back(depths.back() + (is_any(token, {"(", "[", "{"}) ? 1 : 0) -
                     (is_any(token, {")", "]", "}"}) ? 1 : 0));
  }
  return depths;
}

bool is_assignment(const Token& token) {
  return token.kind == TokenKind::Symbol && token.text.ends_with('=') && !is_any(token, {"==", "!=", "<=", ">="});
}

/// What some lines do with names.
struct NameUses {
  Names read;
  Names bound;
  /// As in `sizes[0] = 1` and `sizes.append(1)`.
  Names changed;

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
      if (in_default) read.insert(token.text);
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

/// A statement at the top level, with its decorators and its body.
struct TopStatement {
  std::vector<Line> decorators;
  std::vector<Line> lines;
  /// Of the script's own scope.
  NameUses uses;

  [[nodiscard]] bool starts_with(std::string_view word) const { return is(lines[0][0], word); }
  [[nodiscard]] bool is_import() const { return starts_with("import") || starts_with("from"); }
  [[nodiscard]] std::string_view function_name() const { return starts_with("def") ? lines[0][1].text : ""; }
  [[nodiscard]] bool is_main_guard() const {
    return starts_with("if") && std::ranges::any_of(lines[0], [](const Token& token) { return is(token, "__name__"); });
  }

  /// The tokens after `@fuse` or `@epifuse.fuse`, with the Newline, or none if it has no such decorator.
  [[nodiscard]] Line fuse_arguments() const {
    for (const Line line : decorators) {
      const auto end =
          std::ranges::find_if(line.begin(), line.end() - 1, [](const Token& one) { return is(one, "("); });
      if (is(end[-1], "fuse")) return {end, line.end()};
    }
    return {};
  }

  void find_uses() {
    for (const Line line : lines) is(line[0], "def") ? uses.add_signature(line) : uses.add(line);
    if (!starts_with("def") && !starts_with("class")) return;
    for (const std::string_view local : uses.bound) uses.read.erase(local);
    uses.changed.clear();
    uses.bound = {lines[0][1].text};
    for (const Line line : lines) {
      if (!is(line[0], "global")) continue;
      for (const Token& name : line) uses.bound.insert(name.text);
    }
  }
};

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
  std::erase_if(statements, [](const TopStatement& statement) { return statement.is_main_guard(); });
  for (TopStatement& statement : statements) statement.find_uses();
  return statements;
}

/// `function`, and in turn whatever binds or may change a name that is read.
std::set<const TopStatement*> needed_by(const TopStatement& function, const std::vector<TopStatement>& statements) {
  Names modules;
  std::multimap<std::string_view, const TopStatement*> writers;
  for (const TopStatement& statement : statements) {
    if (statement.is_import()) modules.insert(statement.uses.bound.begin(), statement.uses.bound.end());
    for (const std::string_view name : statement.uses.bound) writers.emplace(name, &statement);
    for (const std::string_view name : statement.uses.changed) {
      if (!modules.contains(name)) writers.emplace(name, &statement);
    }
  }
  std::set<const TopStatement*> needed = {&function};
  std::vector<std::string_view> names(function.uses.read.begin(), function.uses.read.end());
  names.emplace_back("*");
  while (!names.empty()) {
    const auto [first, last] = writers.equal_range(names.back());
    names.pop_back();
    for (auto writer = first; writer != last; ++writer) {
      const Names& read = writer->second->uses.read;
      if (needed.insert(writer->second).second) names.insert(names.end(), read.begin(), read.end());
    }
    writers.erase(first, last);
  }
  return needed;
}

std::string keep_lines(std::string_view text, const std::set<const TopStatement*>& statements) {
  std::istringstream lines{std::string(text)};
  std::string kept;
  int number = 1;
  for (const TopStatement* statement : statements) {
    const int first = statement->lines.front().front().location.line;
    const int last = statement->lines.back().back().location.line;
    for (std::string line; number <= last && std::getline(lines, line); ++number) {
      kept += (number >= first ? line : "") + '\n';
    }
  }
  return kept;
}

/// `arguments` runs from the opening bracket to the Newline.
std::map<std::string, std::string> keyword_arguments(Line arguments) {
  std::map<std::string, std::string> values;
  const std::vector<int> depths = depths_of(arguments);
  std::string name;
  for (std::size_t at = 1; at + 2 < arguments.size(); ++at) {
    const Token& token = arguments[at];
    if (name.empty()) {
      name = token.text;
    } else if (depths[at] == 1 && is(token, ",")) {
      name.clear();
    } else if (depths[at] > 1 || !is(token, "=")) {
      values[name] += token.text;
    }
  }
  return values;
}

}  // namespace

PickedFunction pick_function(std::string_view script, std::string_view name) {
  const Source source(script);
  const std::vector<Token> tokens = tokenize(source);
  const std::vector<TopStatement> statements = split_statements(tokens);
  const TopStatement* function = nullptr;
  std::vector<std::string_view> others;
  for (const TopStatement& statement : statements) {
    if (statement.function_name().empty()) continue;
    others.push_back(statement.function_name());
    if (statement.function_name() == name) function = &statement;
  }
  if (function == nullptr) {
    refuse("it defines no function '{}' at its top level; its functions are: {}", name,
           others.empty() ? "none" : fmt::to_string(fmt::join(others, ", ")));
  }
  return {keep_lines(source.text(), needed_by(*function, statements)), keyword_arguments(function->fuse_arguments())};
}

std::vector<std::string> fused_functions(std::string_view script) {
  const Source source(script);
  const std::vector<Token> tokens = tokenize(source);
  std::vector<std::string> names;
  for (const TopStatement& statement : split_statements(tokens)) {
    if (!statement.fuse_arguments().empty()) names.emplace_back(statement.function_name());
  }
  return names;
}

}  // namespace epifuse::cli
