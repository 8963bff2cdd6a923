#include "cli/script_helpers.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "lang/limits.h"

namespace epifuse::cli {
namespace {

constexpr std::string_view kUseFuse =
    "epifuse.fuse takes such functions in Python, and its emit and explain work there.";

/// The parameters of a `def`, each with its annotation and default, without the markers `*` and `/`.
std::vector<Line> parameters_of(const TopStatement& function) {
  std::vector<Line> parameters = split_at(inside_brackets(function.lines[0].subspan(2)), ",");
  std::erase_if(parameters, [](Line parameter) { return parameter.size() == 1 && is_any(parameter[0], {"*", "/"}); });
  return parameters;
}

/// Where the statements of a line begin: after the colon of a `def`, and else at its start.
std::size_t body_start(Line line) {
  return is(line[0], "def") ? std::min(split_at(line, ":")[0].size() + 1, line.size() - 1) : 0;
}

std::vector<Line> statements_of(Line line) {
  return split_at(line.first(line.size() - 1).subspan(body_start(line)), ";");
}

std::string spelling(const Token& token) {
  return token.kind == TokenKind::String
             ? fmt::format("{0}{1}{0}", token.text.find('"') == std::string_view::npos ? '"' : '\'', token.text)
             : std::string(token.text);
}

std::string default_name(const TopStatement& helper, Line parameter) {
  return fmt::format("_{}_default_{}", helper.function_name(), parameter[0].text);
}

}  // namespace

HelperInliner::HelperInliner(const Source& source, const TopStatement& function,
                             const std::set<const TopStatement*>& statements)
    : source_(source), function_(function) {
  for (const TopStatement* statement : statements) {
    if (is_helper(*statement)) helpers_[statement->function_name()] = statement;
  }
}

bool HelperInliner::is_helper(const TopStatement& statement) const {
  // One that binds more than its own name has a `global`, which the parser is left to refuse.
  return &statement != &function_ && !statement.function_name().empty() && statement.bound.size() == 1 &&
         statement.lines[0].size() > 4;
}

std::string HelperInliner::defaults_of(const TopStatement& helper) {
  const Names none;
  for (const Line parameter : parameters_of(helper)) {
    const std::vector<Line> sides = split_at(parameter, "=");
    if (sides.size() == 2) hoist(default_name(helper, parameter) + " = " + expand(sides[1], {none}), parameter[0]);
  }
  return std::exchange(hoisted_, {});
}

std::optional<std::string> HelperInliner::rewrite(Line line, const TopStatement& statement) {
  const Scope scope{statement.locals};
  const int calls_before = calls_;
  std::string text;
  for (const Token& token : line.first(body_start(line))) text += spelling(token) + " ";
  for (const Line simple : statements_of(line)) {
    const std::string expanded = expand(simple, scope);
    text += std::exchange(hoisted_, {}) + expanded + "; ";
  }
  return calls_ > calls_before ? std::optional(text) : std::nullopt;
}

bool HelperInliner::calls_helper(Line tokens, std::size_t at, const Scope& scope) const {
  return helpers_.contains(tokens[at].text) && !scope.locals.contains(tokens[at].text) && at + 1 < tokens.size() &&
         is(tokens[at + 1], "(");
}

std::string HelperInliner::expand(Line tokens, const Scope& scope, bool in_brackets) {
  const std::vector<int> depths = depths_of(tokens);
  std::string text;
  for (std::size_t at = 0; at < tokens.size(); ++at) {
    const Token& token = tokens[at];
    const bool is_member = at > 0 && is(tokens[at - 1], ".");
    const bool is_keyword = (in_brackets || depths[at] > 0) && at + 1 < tokens.size() && is(tokens[at + 1], "=");
    if (at > 0 && !is_member && !is_any(token, {".", ",", "(", ")", "[", "]"}) && !is_any(tokens[at - 1], {"(", "["})) {
      text += ' ';
    }
    const bool is_variable = token.kind == TokenKind::Name && !is_member && !is_keyword;
    if (is_variable && calls_helper(tokens, at, scope)) {
      const Line arguments = inside_brackets(tokens.subspan(at + 1));
      text += inline_call(token, arguments, scope);
      at += arguments.size() + 2;
    } else {
      text += is_variable ? variable_name(token, scope) : spelling(token);
    }
  }
  return text;
}

std::string HelperInliner::variable_name(const Token& name, const Scope& scope) const {
  if (scope.locals.contains(name.text)) return scope.prefix + spelling(name);
  if (!scope.prefix.empty() && function_.locals.contains(name.text)) {
    source_.fail(
        name.location,
        fmt::format("this is the script's {0}, and {1} has a {0} of its own", name.text, function_.function_name()),
        "Rename one of them.");
  }
  if (helpers_.contains(name.text)) {
    source_.fail(name.location, fmt::format("on the command line, {} can only be called", name.text), kUseFuse);
  }
  return spelling(name);
}

std::string HelperInliner::inline_call(const Token& name, Line arguments, const Scope& caller) {
  const TopStatement& helper = *helpers_.at(name.text);
  if (!helper.decorators.empty()) source_.fail(name.location, fmt::format("{} has a decorator", name.text), kUseFuse);
  if (++depth_ > kMaxNesting) {
    source_.fail(name.location, fmt::format("calls are nested deeper than the limit of {}", kMaxNesting));
  }
  std::string result = fmt::format("_{}{}", name.text, ++calls_);
  const Scope callee{helper.locals, result + "_"};
  bind_parameters(name, arguments, caller, callee);
  for (const Line line : helper.lines) {
    if (is(line[0], "def") && &line[0] != &helper.lines[0][0]) {
      source_.fail(line[0].location, "on the command line, a helper cannot define functions", kUseFuse);
    }
    for (const Line statement : statements_of(line)) {
      const Token& first = statement[0];
      if (is(first, "return")) {
        hoist(result + " = " + expand(statement.subspan(1), callee), first);
        --depth_;
        return result;
      }
      if (first.kind == TokenKind::Keyword && !is(first, "pass")) {
        source_.fail(first.location, fmt::format("on the command line, a helper cannot use '{}'", first.text),
                     kUseFuse);
      }
      if (first.kind != TokenKind::String) hoist(expand(statement, callee), first);
    }
  }
  source_.fail(name.location, fmt::format("{} returns nothing", name.text));
}

void HelperInliner::bind_parameters(const Token& name, Line arguments, const Scope& caller, const Scope& callee) {
  const TopStatement& helper = *helpers_.at(name.text);
  const std::vector<Line> parameters = parameters_of(helper);
  std::vector<bool> is_bound(parameters.size());
  std::size_t position = 0;
  for (const Line argument : split_at(arguments, ",")) {
    const bool is_keyword = argument.size() > 2 && is(argument[1], "=");
    const auto is_named = [&](Line parameter) { return parameter[0].text == argument[0].text; };
    const std::size_t slot = is_keyword ? std::ranges::find_if(parameters, is_named) - parameters.begin() : position++;
    if (slot >= parameters.size() || is_bound[slot] || is_any(argument[0], {"*", "**"}) ||
        is_any(parameters[slot][0], {"*", "**"})) {
      source_.fail(argument[0].location, fmt::format("this argument matches no plain parameter of {}", name.text));
    }
    is_bound[slot] = true;
    const std::string value = expand(argument.subspan(is_keyword ? 2 : 0), caller, true);
    hoist(fmt::format("{}{} = {}", callee.prefix, parameters[slot][0].text, value), name);
  }
  for (std::size_t slot = 0; slot < parameters.size(); ++slot) {
    const Line parameter = parameters[slot];
    if (is_bound[slot]) continue;
    if (split_at(parameter, "=").size() != 2) {
      source_.fail(name.location, fmt::format("{} needs a value for '{}'", name.text, parameter[0].text));
    }
    hoist(fmt::format("{}{} = {}", callee.prefix, parameter[0].text, default_name(helper, parameter)), name);
  }
}

void HelperInliner::hoist(const std::string& statement, const Token& where) {
  bytes_ += statement.size();
  if (bytes_ > kMaxTextBytes) {
    source_.fail(where.location, fmt::format("the helpers expand beyond the limit of {} KiB", kMaxTextBytes / 1024));
  }
  hoisted_ += statement + "; ";
}

}  // namespace epifuse::cli
