#include "lang/defaults.h"

#include <span>
#include <variant>
#include <vector>

#include "lang/arithmetic.h"

namespace epifuse {
namespace {

// A number, a dotted name, or something else.
using Known = std::variant<std::monostate, Number, std::string>;

Known from_path(std::string path) {
  // No name that matters here is longer, and a long chain of attributes must not take quadratic time.
  constexpr std::size_t kLongestPath = 32;
  if (path.size() > kLongestPath) return {};
  if (const std::optional<Number> number = find_constant(path)) return *number;
  return path;
}

std::optional<std::vector<Number>> numbers_of(std::span<const Known> values) {
  std::vector<Number> numbers;
  for (const Known& value : values) {
    if (!std::holds_alternative<Number>(value)) return std::nullopt;
    numbers.push_back(std::get<Number>(value));
  }
  return numbers;
}

Known combine(const Function& function, const Expr& expr, std::span<const Known> operands) {
  if (expr.kind == ExprKind::Number) return expr.number;
  if (expr.kind == ExprKind::Operation) {
    const auto numbers = numbers_of(operands);
    return numbers ? Known(operate(expr.op, *numbers)) : Known();
  }
  const std::string* path = operands.empty() ? nullptr : std::get_if<std::string>(&operands.front());
  if (path == nullptr) return {};
  if (expr.kind == ExprKind::Attribute) return from_path(*path + "." + expr.text);
  if (expr.kind != ExprKind::Call) return {};
  const Expr& last = function.expressions[expr.operands.back()];
  if (*path == "float" && operands.size() == 2 && last.kind == ExprKind::String) return Number(read_float(last.text));
  const auto numbers = numbers_of(operands.subspan(1));
  const std::optional<Number> result = numbers ? call_on_numbers(*path, *numbers) : std::nullopt;
  return result ? Known(*result) : Known();
}

}  // namespace

void DefaultEvaluator::define(const Statement& constant) {
  const std::optional<Number> value = constant.kind == StatementKind::Assign ? evaluate(constant.value) : std::nullopt;
  std::vector<std::pair<ExprId, std::optional<Number>>> targets;
  for (const ExprId target : constant.targets) targets.emplace_back(target, value);
  while (!targets.empty()) {
    const auto [id, number] = targets.back();
    targets.pop_back();
    const Expr& target = function_.expressions[id];
    if (target.kind == ExprKind::Name) constants_[target.text] = number;
    for (const ExprId part : target.operands) targets.emplace_back(part, std::nullopt);
  }
}

std::optional<Number> DefaultEvaluator::evaluate(ExprRange range) const {
  const auto look_up = [this](const std::string& name) -> Known {
    if (const auto found = constants_.find(name); found != constants_.end()) {
      const std::optional<Number>& number = found->second;
      return number ? Known(*number) : Known();
    }
    const auto imported = function_.imports.find(name);
    return from_path(imported == function_.imports.end() ? name : imported->second);
  };
  std::vector<Known> stack;
  for (ExprId id = range.first; id <= range.root; ++id) {
    const Expr& expr = function_.expressions[id];
    try {
      Known value = expr.kind == ExprKind::Name ? look_up(expr.text)
                                                : combine(function_, expr, std::span(stack).last(expr.operands.size()));
      stack.resize(stack.size() - expr.operands.size());
      stack.push_back(std::move(value));
    } catch (const ArithmeticError& error) {
      function_.source->fail(expr.location, error.what());
    }
  }
  const Number* number = std::get_if<Number>(&stack.back());
  return number != nullptr ? std::optional(*number) : std::nullopt;
}

}  // namespace epifuse
