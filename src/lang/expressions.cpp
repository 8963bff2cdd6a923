#include "lang/expressions.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "lang/arithmetic.h"
#include "lang/limits.h"
#include "lang/unicode.h"

namespace epifuse {
namespace {

struct Infix {
  std::string_view text;
  Operator op;
  int precedence;
};

constexpr int kComparison = 1;
// `**` binds tighter than a sign on its left, so `unary` reads it.
constexpr int kPower = 8;
constexpr auto kInfixes = std::to_array<Infix>({
    {"==", Operator::Equal, kComparison},
    {"!=", Operator::NotEqual, kComparison},
    {"<", Operator::Less, kComparison},
    {"<=", Operator::LessEqual, kComparison},
    {">", Operator::Greater, kComparison},
    {">=", Operator::GreaterEqual, kComparison},
    {"|", Operator::Or, 2},
    {"^", Operator::Xor, 3},
    {"&", Operator::And, 4},
    {"<<", Operator::ShiftLeft, 5},
    {">>", Operator::ShiftRight, 5},
    {"+", Operator::Add, 6},
    {"-", Operator::Subtract, 6},
    {"*", Operator::Multiply, 7},
    {"@", Operator::MatMul, 7},
    {"/", Operator::Divide, 7},
    {"//", Operator::FloorDivide, 7},
    {"%", Operator::Remainder, 7},
    {"**", Operator::Power, kPower},
});

const Infix* find_infix(TokenKind kind, std::string_view text) {
  const auto* found = std::ranges::find(kInfixes, text, &Infix::text);
  return kind == TokenKind::Symbol && found != kInfixes.end() ? found : nullptr;
}

std::optional<Operator> prefix_operator(const TokenStream& tokens) {
  if (tokens.at("-")) return Operator::Minus;
  if (tokens.at("+")) return Operator::Plus;
  if (tokens.at("~")) return Operator::Invert;
  return std::nullopt;
}

// Python that the language lacks, with what to write instead.
constexpr auto kForeignSyntax = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"if", "Choose between values with where(condition, a, b)."},
    {"and", "Write (a) & (b)."},
    {"or", "Write (a) | (b)."},
    {"not", "Write ~(a)."},
    {"is", "Every parameter is a tensor or a number; write one program for each case."},
    {"in", "Write (x == a) | (x == b)."},
    {"for", "Write each item out."},
    {"lambda", "Write the expression in place."},
    {":=", "Assign on a line of its own."},
    {"{", "Use a tuple."},
});

bool ends_list(const TokenStream& tokens) {
  return tokens.peek().kind == TokenKind::Newline || tokens.at("=") || tokens.at(";") || tokens.at(")") ||
         tokens.at("]");
}

}  // namespace

std::optional<Operator> update_operator(const Token& token) {
  if (!token.text.ends_with('=')) return std::nullopt;
  const Infix* infix = find_infix(token.kind, token.text.substr(0, token.text.size() - 1));
  if (infix == nullptr || infix->precedence == kComparison) return std::nullopt;
  return infix->op;
}

ExprRange ExpressionParser::single() {
  const auto first = static_cast<ExprId>(function_.expressions.size());
  return {first, expression()};
}

ExprRange ExpressionParser::list() {
  const auto first = static_cast<ExprId>(function_.expressions.size());
  return {first, bare_tuple(&ExpressionParser::element)};
}

void ExpressionParser::count_operation(Location where) {
  if (++operations_ <= kMaxOperations) return;
  function_.source->fail(where, "the program has more operations than the limit of " + std::to_string(kMaxOperations));
}

ExprId ExpressionParser::add(Expr expr) {
  if (expr.kind == ExprKind::Operation || expr.kind == ExprKind::Call || expr.kind == ExprKind::Subscript) {
    count_operation(expr.location);
  }
  function_.expressions.push_back(std::move(expr));
  return static_cast<ExprId>(function_.expressions.size() - 1);
}

ExprId ExpressionParser::add_operation(Operator op, Location where, std::vector<ExprId> operands) {
  return add({.kind = ExprKind::Operation, .location = where, .operands = std::move(operands), .op = op});
}

ExprId ExpressionParser::bare_tuple(Item item) {
  const Location start = tokens_.peek().location;
  std::vector<ExprId> items = {(this->*item)()};
  if (!tokens_.at(",")) {
    if (function_.expressions.back().kind == ExprKind::Starred) tokens_.unexpected("',' after a starred value");
    return items.front();
  }
  while (tokens_.accept(",") && !ends_list(tokens_)) items.push_back((this->*item)());
  return add({ExprKind::Tuple, start, std::move(items)});
}

std::vector<ExprId> ExpressionParser::items_until(std::string_view closer, Item item) {
  std::vector<ExprId> items;
  while (!tokens_.accept(closer)) {
    items.push_back((this->*item)());
    if (!tokens_.accept(",") && !tokens_.at(closer)) tokens_.unexpected("',' or " + in_quotes(closer));
  }
  return items;
}

ExprId ExpressionParser::element() {
  const Location start = tokens_.peek().location;
  if (!tokens_.accept("*")) return expression();
  return add({ExprKind::Starred, start, {expression()}});
}

ExprId ExpressionParser::argument() {
  if (tokens_.peek().kind != TokenKind::Name || !tokens_.at("=", 1)) return element();
  const Token& name = tokens_.take();
  tokens_.take();
  return add({ExprKind::Keyword, name.location, {expression()}, std::string(name.text)});
}

ExprId ExpressionParser::index() {
  const Location start = tokens_.peek().location;
  const auto bound = [&] { return tokens_.at(":") || tokens_.at(",") || tokens_.at("]") ? add({}) : expression(); };
  const ExprId first = tokens_.at(":") ? add({}) : element();
  if (function_.expressions.back().kind == ExprKind::Starred || !tokens_.accept(":")) return first;
  const ExprId stop = bound();
  const ExprId step = tokens_.accept(":") ? bound() : add({});
  return add({ExprKind::Slice, start, {first, stop, step}});
}

ExprId ExpressionParser::expression() {
  const ExprId value = binary(kComparison);
  refuse_foreign_syntax();
  return value;
}

ExprId ExpressionParser::binary(int least_precedence) {
  ExprId left = unary();
  for (bool compared = false;;) {
    const Infix* infix = find_infix(tokens_.peek().kind, tokens_.peek().text);
    if (infix == nullptr || infix->precedence < least_precedence) return left;
    const Location where = tokens_.take().location;
    if (std::exchange(compared, infix->precedence == kComparison)) {
      function_.source->fail(where, "comparisons cannot be chained", "Write (a < b) & (b < c), with the brackets.");
    }
    left = add_operation(infix->op, where, {left, binary(infix->precedence + 1)});
  }
}

// Signs and powers group to the right, so each waits until the last operand is read.
ExprId ExpressionParser::unary() {
  std::vector<Expr> waiting;
  ExprId value = 0;
  while (true) {
    // A negative literal is no operation, and the least int64 has no positive twin.
    if (tokens_.at("-") && tokens_.peek(1).kind == TokenKind::Number && !tokens_.at("**", 2)) {
      const Location where = tokens_.take().location;
      value = number("-" + std::string(tokens_.take().text), where);
      break;
    }
    if (const std::optional<Operator> sign = prefix_operator(tokens_)) {
      waiting.push_back({.location = tokens_.take().location, .op = *sign});
      continue;
    }
    value = trailers(atom());
    if (!tokens_.at("**")) break;
    waiting.push_back({.location = tokens_.take().location, .operands = {value}, .op = Operator::Power});
  }
  for (; !waiting.empty(); waiting.pop_back()) {
    Expr& operation = waiting.back();
    operation.operands.push_back(value);
    value = add_operation(operation.op, operation.location, std::move(operation.operands));
  }
  return value;
}

ExprId ExpressionParser::trailers(ExprId value) {
  while (true) {
    const Location where = tokens_.peek().location;
    if (tokens_.accept(".")) {
      const Token& name = tokens_.expect_name();
      value = add({ExprKind::Attribute, name.location, {value}, std::string(name.text)});
    } else if (tokens_.accept("(")) {
      std::vector<ExprId> operands = items_until(")", &ExpressionParser::argument);
      const auto is_keyword = [&](ExprId id) { return function_.expressions[id].kind == ExprKind::Keyword; };
      if (!std::ranges::is_sorted(operands, {}, is_keyword)) {
        function_.source->fail(where, "an argument without a keyword follows one that has it");
      }
      operands.insert(operands.begin(), value);
      value = add({ExprKind::Call, function_.expressions[value].location, std::move(operands)});
    } else if (tokens_.accept("[")) {
      value = add({ExprKind::Subscript, where, {value, bare_tuple(&ExpressionParser::index)}});
      tokens_.expect("]");
    } else {
      return value;
    }
  }
}

ExprId ExpressionParser::atom() {
  const Token& token = tokens_.peek();
  const Location where = token.location;
  if (token.kind == TokenKind::Number) return number(tokens_.take().text, where);
  if (token.kind == TokenKind::Name) return add({ExprKind::Name, where, {}, std::string(tokens_.take().text)});
  if (token.kind == TokenKind::String) {
    std::string text;
    while (tokens_.peek().kind == TokenKind::String) text += tokens_.take().text;
    return add({ExprKind::String, where, {}, std::move(text)});
  }
  if (tokens_.accept("True") || tokens_.accept("False")) {
    return add({.kind = ExprKind::Number, .location = where, .number = token.text == "True"});
  }
  if (tokens_.accept("None")) return add({ExprKind::None, where});
  if (tokens_.accept("...")) return add({ExprKind::Ellipsis, where});
  if (tokens_.accept("[")) return add({ExprKind::List, where, items_until("]", &ExpressionParser::element)});
  if (tokens_.accept("(")) {
    const ExprId inner = tokens_.at(")") ? add({ExprKind::Tuple, where}) : bare_tuple(&ExpressionParser::element);
    tokens_.expect(")");
    return inner;
  }
  refuse_foreign_syntax();
  tokens_.unexpected("a value");
}

ExprId ExpressionParser::number(std::string_view text, Location where) {
  try {
    return add({.kind = ExprKind::Number, .location = where, .number = read_literal(text)});
  } catch (const ArithmeticError& error) {
    function_.source->fail(where, error.what());
  }
}

void ExpressionParser::refuse_foreign_syntax() const {
  for (const auto& [text, remedy] : kForeignSyntax) {
    if (tokens_.at(text)) {
      function_.source->fail(tokens_.peek().location, in_quotes(text) + " is not part of the language", remedy);
    }
  }
}

}  // namespace epifuse
