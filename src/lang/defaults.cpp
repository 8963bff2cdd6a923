#include "lang/defaults.h"

#include <algorithm>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "lang/arithmetic.h"

namespace epifuse {
namespace {

using Known = DefaultEvaluator::Known;

Known from_path(std::string_view path) {
  // No name that matters here is longer, and a long chain of attributes must not take quadratic time.
  constexpr std::size_t kLongestPath = 32;
  if (path.size() > kLongestPath) return {};
  if (const std::optional<Number> number = find_constant(path)) return *number;
  return std::string(path);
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
  const Expr& value = function_.expressions[constant.value.root];
  const Known whole = constant.kind == StatementKind::Assign ? follow(constant.value) : Known();
  // In `A, B = 1, 2` each item is an expression of its own, which starts where the one before it ends.
  std::vector<Known> items;
  if (value.kind == ExprKind::Tuple) {
    ExprId first = constant.value.first;
    for (const ExprId item : value.operands) items.push_back(follow({std::exchange(first, item + 1), item}));
  }
  const auto is_starred = [this](ExprId id) { return function_.expressions[id].kind == ExprKind::Starred; };
  if (std::ranges::any_of(value.operands, is_starred)) items.clear();
  for (const ExprId target : constant.targets) {
    assign(target, whole);
    const std::vector<ExprId>& parts = function_.expressions[target].operands;
    for (std::size_t i = 0; parts.size() == items.size() && i < parts.size(); ++i) assign(parts[i], items[i]);
  }
}

void DefaultEvaluator::assign(ExprId target, const Known& value) {
  const Expr& expr = function_.expressions[target];
  if (expr.kind == ExprKind::Name) constants_[expr.text] = value;
  for (const ExprId part : expr.operands) assign(part, {});
}

std::optional<Number> DefaultEvaluator::evaluate(ExprRange range) const {
  const Known value = follow(range);
  return std::holds_alternative<Number>(value) ? std::optional(std::get<Number>(value)) : std::nullopt;
}

Known DefaultEvaluator::follow(ExprRange range) const {
  const auto look_up = [this](const std::string& name) {
    if (const auto found = constants_.find(name); found != constants_.end()) return found->second;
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
  return stack.back();
}

}  // namespace epifuse
