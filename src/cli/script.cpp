#include "cli/script.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "cli/input_error.h"
#include "cli/script_helpers.h"
#include "cli/script_statements.h"

namespace epifuse::cli {
namespace {

/// The arguments of its `@fuse` or `@epifuse.fuse`, if it has such a decorator.
std::optional<Line> fuse_arguments(const TopStatement& statement) {
  for (const Line line : statement.decorators) {
    const auto end = std::ranges::find_if(line.begin(), line.end() - 1, [](const Token& one) { return is(one, "("); });
    if (is(end[-1], "fuse")) return inside_brackets({end, line.end()});
  }
  return std::nullopt;
}

/// `function`, and in turn whatever binds or may change a name that is read.
std::set<const TopStatement*> needed_by(const TopStatement& function, const std::vector<TopStatement>& statements) {
  Names modules;
  std::multimap<std::string_view, const TopStatement*> writers;
  for (const TopStatement& statement : statements) {
    if (statement.starts_with("import") || statement.starts_with("from"))
      modules.insert(statement.bound.begin(), statement.bound.end());
    for (const std::string_view name : statement.bound) writers.emplace(name, &statement);
    for (const std::string_view name : statement.changed) {
      if (!modules.contains(name)) writers.emplace(name, &statement);
    }
  }
  std::set<const TopStatement*> needed = {&function};
  std::vector<std::string_view> names(function.read.begin(), function.read.end());
  names.emplace_back("*");
  while (!names.empty()) {
    const auto [first, last] = writers.equal_range(names.back());
    names.pop_back();
    for (auto writer = first; writer != last; ++writer) {
      const Names& read = writer->second->read;
      if (needed.insert(writer->second).second) names.insert(names.end(), read.begin(), read.end());
    }
    writers.erase(first, last);
  }
  return needed;
}

/// The script with `statements` alone, each on its own lines, and with the calls of helpers written out.
std::string program_text(const Source& source, const TopStatement& function,
                         const std::set<const TopStatement*>& statements) {
  std::vector<std::string> original;
  std::istringstream stream{std::string(source.text())};
  for (std::string line; std::getline(stream, line);) original.push_back(std::move(line));

  HelperInliner inliner(source, function, statements);
  std::vector<std::string> kept(original.size());
  for (const TopStatement* statement : statements) {
    if (inliner.is_helper(*statement)) {
      kept[statement->lines[0][0].location.line - 1] = inliner.defaults_of(*statement);
      continue;
    }
    for (const Line line : statement->lines) {
      const int first = line.front().location.line - 1;
      const int end = std::min<int>(line.back().location.line, std::ssize(original));
      std::copy(original.begin() + first, original.begin() + end, kept.begin() + first);
      if (std::optional<std::string> rewritten = inliner.rewrite(line, *statement)) {
        std::fill(kept.begin() + first, kept.begin() + end, "");
        kept[first] = std::string(line[0].indent, ' ') + *rewritten;
      }
    }
  }
  return fmt::format("{}\n", fmt::join(kept, "\n"));
}

std::map<std::string, std::string> keyword_arguments(Line arguments) {
  std::map<std::string, std::string> values;
  for (const Line argument : split_at(arguments, ",")) {
    std::string& value = values[std::string(argument[0].text)];
    for (const Token& token : argument.subspan(std::min<std::size_t>(2, argument.size()))) value += token.text;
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
  return {program_text(source, *function, needed_by(*function, statements)),
          keyword_arguments(fuse_arguments(*function).value_or(Line()))};
}

std::vector<std::string> fused_functions(std::string_view script) {
  const Source source(script);
  const std::vector<Token> tokens = tokenize(source);
  std::vector<std::string> names;
  for (const TopStatement& statement : split_statements(tokens)) {
    if (fuse_arguments(statement)) names.emplace_back(statement.function_name());
  }
  return names;
}

}  // namespace epifuse::cli
