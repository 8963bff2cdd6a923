// Follows a program's names with no shapes at hand, to refuse what is wrong whatever the operands are.
#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/trace.h"
#include "ir/tracer/names.h"
#include "lang/limits.h"

namespace epifuse {
namespace {

using tracer::Symbol;
using tracer::Value;

class Checker {
 public:
  explicit Checker(const Function& function) : function_(function), source_(*function.source) {}

  void run() {
    for (const Statement& statement : function_.constants) check(statement);
    multiplies_ = function_.implicit_parameters > 0;
    if (multiplies_) variables_["accum"] = std::nullopt;
    for (const Parameter& parameter : function_.named_parameters()) variables_[parameter.name] = std::nullopt;
    for (const Statement& statement : function_.body) check(statement);
    if (!multiplies_) tracer::refuse_no_product(function_);
  }

 private:
  // A function, a method or a module, if the text alone shows it to be one.
  using Known = std::optional<Symbol>;

  void check(const Statement& statement) {
    if (statement.kind == StatementKind::Update) look_up(function_.expressions[statement.targets.front()]);
    std::vector<Known> stack;
    for (ExprId id = statement.value.first; id <= statement.value.root; ++id) {
      const Expr& expr = function_.expressions[id];
      Known known = visit(expr, expr.operands.empty() ? std::nullopt : stack[stack.size() - expr.operands.size()]);
      stack.resize(stack.size() - expr.operands.size());
      stack.push_back(std::move(known));
    }
    for (const ExprId target : statement.targets) define(function_.expressions[target], stack.back());
    if (statement.kind == StatementKind::Return) count_outputs(function_.expressions[statement.value.root]);
  }

  void define(const Expr& target, const Known& known) {
    if (target.kind == ExprKind::Name) variables_[target.text] = known && !known->self ? known : std::nullopt;
    for (const ExprId part : target.operands) define(function_.expressions[part], std::nullopt);
  }

  Known visit(const Expr& expr, const Known& first_operand) {
    if (expr.kind == ExprKind::Operation && expr.op == Operator::MatMul) multiplies_ = true;
    if (expr.kind == ExprKind::Name) return look_up(expr);
    if (expr.kind == ExprKind::Attribute) return member(expr, first_operand);
    if (expr.kind == ExprKind::Call && first_operand) check_call(expr, *first_operand);
    return std::nullopt;
  }

  static Known symbol_in(const Value& value) {
    return value.as<Symbol>() != nullptr ? Known(*value.as<Symbol>()) : std::nullopt;
  }

  Known look_up(const Expr& name) const {
    if (const auto variable = variables_.find(name.text); variable != variables_.end()) return variable->second;
    const std::optional<Value> value = tracer::find_global(function_, name.text);
    if (value) return symbol_in(*value);
    std::vector<std::string_view> names;
    names.reserve(variables_.size());
    for (const auto& [variable, known] : variables_) names.push_back(variable);
    tracer::refuse_unknown(source_, name, std::move(names));
  }

  Known member(const Expr& expr, const Known& owner) const {
    if (owner && !owner->self) {
      const std::optional<Value> value = tracer::find_member(*owner, expr.text);
      if (!value) tracer::refuse_unknown(source_, expr);
      return symbol_in(*value);
    }
    if (!tracer::is_attribute(expr.text)) tracer::refuse_unknown(source_, expr);
    return Symbol{"Tensor." + expr.text, tracer::Traced{}};
  }

  void check_call(const Expr& call, const Symbol& callee) {
    const tracer::Callable* callable = tracer::find_function(callee.path);
    if (callable != nullptr && callable->is_product) multiplies_ = true;
    std::size_t positional = callee.self ? 1 : 0;
    std::vector<std::string_view> keywords;
    for (const ExprId id : std::span(call.operands).subspan(1)) {
      const Expr& argument = function_.expressions[id];
      if (argument.kind == ExprKind::Starred) return;
      if (argument.kind == ExprKind::Keyword) keywords.push_back(argument.text);
      positional += keywords.empty() ? 1 : 0;
    }
    if (callable != nullptr) static_cast<void>(callable->signature.match(positional, keywords, source_, call.location));
  }

  void count_outputs(const Expr& result) const {
    const auto is_single = [this](ExprId id) { return function_.expressions[id].kind != ExprKind::Starred; };
    const bool is_tuple = result.kind == ExprKind::Tuple || result.kind == ExprKind::List;
    if (is_tuple && static_cast<std::size_t>(std::ranges::count_if(result.operands, is_single)) > kMaxOutputs) {
      source_.fail(result.location, "the program has more outputs than the limit of " + std::to_string(kMaxOutputs));
    }
  }

  const Function& function_;
  const Source& source_;
  std::map<std::string_view, Known> variables_;
  bool multiplies_ = false;
};

}  // namespace

void check(const Function& function) { Checker(function).run(); }

}  // namespace epifuse
