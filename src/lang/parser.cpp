#include "lang/parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <span>
#include <utility>

#include "epifuse/error.h"
#include "lang/defaults.h"
#include "lang/expressions.h"
#include "lang/lexer.h"
#include "lang/limits.h"
#include "lang/unicode.h"

namespace epifuse {
namespace {

constexpr std::string_view kExample =
    "A program is one function, such as: def epilogue(accum, bias): return accum + bias";

class Parser {
 public:
  explicit Parser(Function& function)
      : function_(function),
        source_(*function.source),
        tokens_(source_),
        expressions_(tokens_, function),
        defaults_(function) {}

  void run() {
    while (tokens_.peek().kind != TokenKind::End) {
      if (tokens_.at("@")) {
        skip_until({});
        tokens_.take();
      } else if (tokens_.at("def")) {
        definition();
      } else {
        outer_line();
      }
    }
    if (function_.name.empty()) source_.fail({}, "the text defines no function", kExample);
  }

 private:
  void outer_line() {
    const Token& first = tokens_.peek();
    if (first.kind == TokenKind::Keyword && !tokens_.at("import") && !tokens_.at("from"))
      refuse_outside(first.location);
    const std::size_t before = function_.constants.size();
    line(function_.constants);
    for (const Statement& statement : std::span(function_.constants).subspan(before)) {
      if (statement.kind == StatementKind::Return || statement.targets.empty()) refuse_outside(statement.location);
      if (function_.name.empty()) defaults_.define(statement);
    }
  }

  [[noreturn]] void refuse_outside(Location where) const {
    source_.fail(where, "only imports and constants may stand outside the function", kExample);
  }

  void definition() {
    const Token& def = tokens_.take();
    if (!function_.name.empty()) {
      source_.fail(def.location, "the text defines a second function",
                   "A program is one function; write the other's body into it.");
    }
    const Token& name = tokens_.expect_name();
    function_.name = name.text;
    function_.location = name.location;
    parameters();
    if (tokens_.accept("->")) skip_until({":"});
    tokens_.expect(":");
    if (tokens_.peek().kind == TokenKind::Newline) {
      tokens_.take();
      block(def.indent);
    } else {
      line(function_.body);
    }
    end_at_return();
  }

  void parameters() {
    std::vector<Parameter>& all = function_.parameters;
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      const bool marker = (tokens_.at("*") || tokens_.at("/")) && tokens_.peek(1).kind != TokenKind::Name;
      if (marker) {
        tokens_.take();
      } else {
        parameter();
      }
      if (!tokens_.accept(",") && !tokens_.at(")")) tokens_.unexpected("',' or ')'");
    }
    const auto accum = std::ranges::find(all, "accum", &Parameter::name);
    if (accum == all.end()) return;
    const Location where = accum->location;
    all.erase(accum);
    all.insert(all.begin(), {{.name = "a", .location = where}, {.name = "b", .location = where}});
    function_.implicit_parameters = 2;
  }

  void parameter() {
    std::vector<Parameter>& all = function_.parameters;
    if (tokens_.at("*") || tokens_.at("**")) {
      source_.fail(tokens_.peek().location, "a program takes no starred parameters", "Name each input.");
    }
    const Token& name = tokens_.expect_name();
    if (std::ranges::count(all, name.text, &Parameter::name) > 0) {
      source_.fail(name.location, fmt::format("two parameters are named {}", in_quotes(name.text)));
    }
    all.push_back({.name = std::string(name.text), .location = name.location});
    if (all.size() - std::ranges::count(all, "accum", &Parameter::name) > kMaxInputs) {
      source_.fail(name.location, fmt::format("the program has more inputs than the limit of {}", kMaxInputs));
    }
    if (tokens_.accept(":")) skip_until({",", ")", "="});
    if (!tokens_.accept("=")) return;
    const Location where = tokens_.peek().location;
    all.back().default_value = defaults_.evaluate(expressions_.single());
    if (!all.back().default_value)
      source_.fail(where, fmt::format("the default of {} is not a number", in_quotes(name.text)));
  }

  void block(int outer_indent) {
    const int indent = tokens_.peek().indent;
    if (indent <= outer_indent) source_.fail(tokens_.peek().location, "the function's body must be indented");
    while (tokens_.peek().indent > outer_indent) {
      if (tokens_.peek().indent != indent) {
        source_.fail(tokens_.peek().location, "this line is not indented like the first line of the body",
                     "Indent every line alike, with spaces or with tabs.");
      }
      line(function_.body);
    }
  }

  // As in Python, what follows the first `return` never runs.
  void end_at_return() {
    std::vector<Statement>& body = function_.body;
    const auto last = std::ranges::find(body, StatementKind::Return, &Statement::kind);
    if (last == body.end()) {
      source_.fail(body.empty() ? function_.location : body.back().location, "the function returns nothing",
                   "End it with a return statement, indented like the rest of its body.");
    }
    body.erase(last + 1, body.end());
  }

  void line(std::vector<Statement>& statements) {
    statement(statements);
    while (tokens_.accept(";") && tokens_.peek().kind != TokenKind::Newline) statement(statements);
    if (tokens_.peek().kind != TokenKind::Newline) tokens_.unexpected("the end of the statement");
    tokens_.take();
  }

  void statement(std::vector<Statement>& statements) {
    const Token& first = tokens_.peek();
    if (tokens_.accept("pass")) return;
    if (tokens_.accept("import")) return import_modules();
    if (tokens_.accept("from")) return import_names();
    if (tokens_.accept("return")) {
      return statements.push_back(
          {.kind = StatementKind::Return, .location = first.location, .value = expressions_.list()});
    }
    if (first.kind == TokenKind::Keyword && !tokens_.at("True") && !tokens_.at("False") && !tokens_.at("None")) {
      source_.fail(first.location, fmt::format("'{}' is not part of the language", first.text),
                   first.text == "if" ? "Choose between values with where(condition, a, b)."
                                      : "A program holds assignments and one return statement.");
    }
    if (std::optional<Statement> found = assignment()) statements.push_back(std::move(*found));
  }

  // Gives nothing for a docstring or a bare annotation.
  std::optional<Statement> assignment() {
    Statement statement{.location = tokens_.peek().location, .value = expressions_.list()};
    const Expr& first = function_.expressions.back();
    const bool is_name = first.kind == ExprKind::Name;
    if (first.kind == ExprKind::String && !tokens_.at("=")) return std::nullopt;
    if (const std::optional<Operator> op = update_operator(tokens_.peek())) {
      if (!is_name) refuse_target(first);
      statement.kind = StatementKind::Update;
      statement.op = *op;
      statement.location = tokens_.take().location;
      expressions_.count_operation(statement.location);
      statement.targets = {statement.value.root};
      statement.value = expressions_.list();
      return statement;
    }
    if (is_name && tokens_.accept(":")) {
      skip_until({"=", ";"});
      if (!tokens_.at("=")) return std::nullopt;
    }
    while (tokens_.accept("=")) {
      check_target(statement.value);
      statement.targets.push_back(statement.value.root);
      statement.value = expressions_.list();
    }
    return statement;
  }

  void check_target(ExprRange range) const {
    const auto is_starred = [this](ExprId id) { return function_.expressions[id].kind == ExprKind::Starred; };
    for (ExprId id = range.root; id >= range.first; --id) {
      const Expr& expr = function_.expressions[id];
      if (expr.kind == ExprKind::Name || expr.kind == ExprKind::Starred) continue;
      if (expr.kind != ExprKind::Tuple && expr.kind != ExprKind::List) refuse_target(expr);
      if (std::ranges::count_if(expr.operands, is_starred) > 1) source_.fail(expr.location, "two targets are starred");
    }
  }

  [[noreturn]] void refuse_target(const Expr& target) const {
    source_.fail(target.location, "only a name can be assigned to",
                 target.kind == ExprKind::Subscript ? "Build the new value with where(...) or cat(...)." : "");
  }

  std::string dotted_name() {
    std::string path(tokens_.expect_name().text);
    while (tokens_.accept(".")) path.append(".").append(tokens_.expect_name().text);
    return path;
  }

  void import_modules() {
    do {
      std::string path = dotted_name();
      if (tokens_.accept("as")) function_.imports[std::string(tokens_.expect_name().text)] = std::move(path);
    } while (tokens_.accept(","));
  }

  void import_names() {
    while (tokens_.accept(".") || tokens_.accept("...")) continue;
    const std::string module = tokens_.at("import") ? "" : dotted_name();
    // A module that we do not know may have taken the language's names in from one that we do.
    const bool known = module == "math" || module == "torch" || module == "torch.nn" || module == "epifuse";
    tokens_.expect("import");
    if (tokens_.accept("*")) {
      // Every other name of the language is there with no import.
      for (const std::string name : {"pi", "tau", "e", "inf", "nan"}) {
        if (known) function_.imports[name] = fmt::format("{}.{}", module, name);
      }
      return;
    }
    const bool bracketed = tokens_.accept("(");
    do {
      const std::string name(tokens_.expect_name().text);
      const std::string alias(tokens_.accept("as") ? tokens_.expect_name().text : name);
      function_.imports[alias] = known ? fmt::format("{}.{}", module, name) : name;
    } while (tokens_.accept(",") && !tokens_.at(")"));
    if (bracketed) tokens_.expect(")");
  }

  // Passes over an annotation or a decorator, up to one of `stops` outside brackets, or to the end of the line.
  void skip_until(std::initializer_list<std::string_view> stops) {
    const auto at = [this](std::string_view text) { return tokens_.at(text); };
    for (int depth = 0; tokens_.peek().kind != TokenKind::Newline; tokens_.take()) {
      if (depth == 0 && std::ranges::any_of(stops, at)) return;
      if (at("(") || at("[") || at("{")) ++depth;
      if (at(")") || at("]") || at("}")) --depth;
    }
  }

  Function& function_;
  const Source& source_;
  TokenStream tokens_;
  ExpressionParser expressions_;
  DefaultEvaluator defaults_;
};

}  // namespace

Function parse(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    throw ProgramError(fmt::format("the program's text is longer than the limit of {} KiB", kMaxTextBytes / 1024), 1,
                       1);
  }
  Function function{.source = std::make_shared<const Source>(text)};
  Parser(function).run();
  return function;
}

}  // namespace epifuse
