// Runs a program's statements on symbolic tensors.
#include "ir/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <string>
#include <utility>

#include "epifuse/error.h"
#include "ir/extents.h"
#include "ir/passes.h"
#include "ir/tracer/functions.h"
#include "ir/tracer/names.h"
#include "ir/types.h"
#include "lang/arithmetic.h"
#include "lang/limits.h"
#include "lang/unicode.h"

namespace epifuse {
namespace tracer {
namespace {

NodeId first_product(const Graph& graph) {
  return static_cast<NodeId>(std::ranges::find(graph.nodes, NodeKind::MatMul, &Node::kind) - graph.nodes.begin());
}

DType output_type(const Traced& x, DType out_dtype) {
  if (x.is_cast) return x.nominal;
  return !is_floating(x.dtype) || x.origin.kind == Origin::Kind::Reduced ? x.dtype : out_dtype;
}

class Interpreter {
 public:
  Interpreter(const Function& function, Graph& graph)
      : function_(function), graph_(graph), builder_(graph, function.implicit_parameters > 0) {}

  void run(std::span<const Input> inputs, std::optional<DType> out_dtype) {
    for (const Statement& statement : function_.constants) execute(statement);
    if (function_.implicit_parameters > 0) bind_accum(inputs);
    for (int index = function_.implicit_parameters; index < std::ssize(inputs); ++index)
      variables_[function_.parameters[index].name] = read_input(index, inputs[index]);
    for (const Statement& statement : std::span(function_.body).first(function_.body.size() - 1)) execute(statement);
    const Statement& last = function_.body.back();
    const Value result = evaluate(last.value);
    builder_.move_to(last.location);
    add_outputs(result, &expression(last.value.root), out_dtype.value_or(default_out_dtype()));
    if (graph_.outputs.empty()) builder_.fail("the function returns no tensor");
    name_outputs();
    label_sizes(graph_, builder_.scalars().sizes());
  }

 private:
  [[nodiscard]] const Expr& expression(ExprId id) const { return function_.expressions[id]; }

  void bind_accum(std::span<const Input> inputs) {
    const std::array operands = {read_input(0, inputs[0]), read_input(1, inputs[1])};
    const Term accum = builder_.operate(Operator::MatMul, {operands[0], operands[1]});
    builder_.introduce(*accum.tensor(), "accum");
    variables_["accum"] = accum;
  }

  Term read_input(int index, const Input& input) {
    const Parameter& parameter = function_.parameters[index];
    builder_.move_to(parameter.location);
    if (const auto* number = std::get_if<Number>(&input)) return builder_.scalars().argument(index, *number);
    if (const auto* tensor = std::get_if<Tensor>(&input)) return builder_.input(index, parameter.name, *tensor);
    throw OperandError(fmt::format("the input {} was not given", in_quotes(parameter.name)));
  }

  [[nodiscard]] DType default_out_dtype() const {
    const NodeId product = first_product(graph_);
    if (product == std::ssize(graph_.nodes)) refuse_no_product(function_);
    const DType left = graph_.nodes[product].factor_types[0];
    return bytes_of(left) > 1 ? left : DType::BFloat16;
  }

  void execute(const Statement& statement) {
    Value value = evaluate(statement.value);
    if (statement.kind == StatementKind::Update) {
      const Value old = look_up(expression(statement.targets.front()));
      if (old.as<Tuple>() != nullptr && old.as<Tuple>()->kind == Tuple::Kind::List) {
        function_.source->fail(statement.location, "a list cannot be changed in place", "Write x = x + y.");
      }
      const Expr operation{.kind = ExprKind::Operation, .location = statement.location, .op = statement.op};
      value = evaluate(operation, std::array{old, value});
      if (old.as<Traced>() != nullptr) builder_.overwrite(*old.as<Traced>());
    }
    for (const ExprId target : statement.targets) assign(expression(target), value);
  }

  void assign(const Expr& target, const Value& value) {
    if (target.kind == ExprKind::Name) {
      if (value.as<Traced>() != nullptr) builder_.name(*value.as<Traced>(), target.text);
      variables_[target.text] = value;
      return;
    }
    builder_.move_to(target.location);
    const Tuple tuple = unpack(value);
    const std::vector<Value>& items = *tuple.items;
    const auto is_starred = [this](ExprId id) { return expression(id).kind == ExprKind::Starred; };
    const std::ptrdiff_t spare = std::ssize(items) - std::ssize(target.operands);
    if (std::ranges::any_of(target.operands, is_starred) ? spare < -1 : spare != 0) {
      builder_.fail(fmt::format("{} values cannot be unpacked into {} names", items.size(), target.operands.size()));
    }
    auto next = items.begin();
    for (const ExprId part : target.operands) {
      if (is_starred(part)) {
        assign(expression(expression(part).operands.front()),
               builder_.tuple({next, next + (spare + 1)}, Tuple::Kind::List));
        next += spare + 1;
      } else {
        assign(expression(part), *next++);
      }
    }
  }

  Tuple unpack(const Value& value) {
    if (const auto* tuple = value.as<Tuple>()) return *tuple;
    const auto* tensor = value.as<Traced>();
    if (tensor == nullptr || tensor->shape.empty())
      builder_.fail(fmt::format("{} cannot be unpacked", describe(value)));
    return unbind_along(builder_, *tensor, 0);
  }

  [[nodiscard]] Value look_up(const Expr& name) const {
    if (const auto variable = variables_.find(name.text); variable != variables_.end()) return variable->second;
    std::optional<Value> global = find_global(function_, name.text);
    if (!global) refuse_unknown(*function_.source, name);
    return std::move(*global);
  }

  Value evaluate(ExprRange range) {
    std::vector<Value> stack;
    for (ExprId id = range.first; id <= range.root; ++id) {
      const Expr& expr = expression(id);
      Value value = evaluate(expr, std::span(stack).last(expr.operands.size()));
      stack.resize(stack.size() - expr.operands.size());
      stack.push_back(std::move(value));
    }
    return std::move(stack.back());
  }

  Value evaluate(const Expr& expr, std::span<const Value> operands) try {
    builder_.move_to(expr.location);
    switch (expr.kind) {
      case ExprKind::Number:
        return Scalar{expr.number};
      case ExprKind::String:
        return std::string_view(expr.text);
      case ExprKind::None:
        return None{};
      case ExprKind::Ellipsis:
        return Ellipsis{};
      case ExprKind::Name:
        return look_up(expr);
      case ExprKind::Attribute:
        return attribute(builder_, operands[0], expr.text);
      case ExprKind::Operation:
        return operate(expr.op, operands);
      case ExprKind::Tuple:
        return builder_.tuple(spread(expr.operands, operands));
      case ExprKind::List:
        return builder_.tuple(spread(expr.operands, operands), Tuple::Kind::List);
      case ExprKind::Slice:
        return builder_.tuple(spread(expr.operands, operands), Tuple::Kind::Slice);
      case ExprKind::Starred:
        return unpack(operands[0]);
      case ExprKind::Keyword:
        return operands[0];
      case ExprKind::Call:
        return call(expr, operands);
      case ExprKind::Subscript:
        return subscript(builder_, operands[0], operands[1]);
    }
    return None{};
  } catch (const ArithmeticError& error) {
    builder_.fail(error.what());
  }

  // The values, with each starred one replaced by its items.
  std::vector<Value> spread(std::span<const ExprId> ids, std::span<const Value> values) {
    std::vector<Value> items;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const bool starred = expression(ids[i]).kind == ExprKind::Starred;
      const std::span<const Value> more = starred ? std::span(*values[i].as<Tuple>()->items) : values.subspan(i, 1);
      if (starred) builder_.spend(more.size());
      items.insert(items.end(), more.begin(), more.end());
    }
    return items;
  }

  Value operate(Operator op, std::span<const Value> operands) {
    if (const auto* tuple = operands[0].as<Tuple>(); tuple != nullptr && tuple->kind != Tuple::Kind::Extrema) {
      if (op == Operator::Add && operands[1].as<Tuple>() != nullptr) return join(*tuple, *operands[1].as<Tuple>(), 1);
      if (op == Operator::Multiply)
        return join(builder_.tuple({}, tuple->kind), *tuple, to_integer(builder_, operands[1], "a tuple's factor"));
    }
    std::vector<Term> terms;
    for (const Value& operand : operands) terms.push_back(to_term(builder_, operand, "an operand"));
    return builder_.operate(op, std::move(terms));
  }

  Tuple join(const Tuple& head, const Tuple& tail, std::int64_t repeats) {
    std::vector<Value> items = *head.items;
    for (std::int64_t i = 0; i < repeats; ++i) {
      builder_.spend(tail.weight);
      items.insert(items.end(), tail.items->begin(), tail.items->end());
    }
    return builder_.tuple(std::move(items), head.kind);
  }

  Value call(const Expr& expr, std::span<const Value> operands) {
    const auto* symbol = operands[0].as<Symbol>();
    const Callable* callable = symbol != nullptr ? find_function(symbol->path) : nullptr;
    if (callable == nullptr) builder_.fail(fmt::format("{} cannot be called", describe(operands[0])));
    std::vector<Value> values = spread(std::span(expr.operands).subspan(1), operands.subspan(1));
    if (symbol->self) values.insert(values.begin(), *symbol->self);
    std::vector<std::string_view> keywords;
    for (const ExprId id : expr.operands) {
      if (expression(id).kind == ExprKind::Keyword) keywords.push_back(expression(id).text);
    }
    const Signature& signature = callable->signature;
    const std::vector<std::size_t> slots =
        signature.match(values.size() - keywords.size(), keywords, *function_.source, expr.location);
    std::vector<std::vector<Value>> given(signature.formals().size());
    for (std::size_t i = 0; i < slots.size(); ++i) given[slots[i]].push_back(std::move(values[i]));
    std::vector<Value> arguments;
    for (std::size_t slot = 0; slot < given.size(); ++slot) {
      std::vector<Value>& those = given[slot];
      if (those.empty()) those.push_back(signature.formals()[slot].default_value.value());
      if (those.size() > 1) those = {builder_.tuple(those)};
      arguments.push_back(std::move(those.front()));
    }
    return callable->run(Call(builder_, signature, std::move(arguments)));
  }

  // Tuples are flattened. `expr` is what the value was written as, if that is known.
  void add_outputs(const Value& value, const Expr* expr, DType out_dtype) {
    if (const auto* tuple = value.as<Tuple>()) {
      const auto is_starred = [this](ExprId id) { return expression(id).kind == ExprKind::Starred; };
      const bool written_out = expr != nullptr && (expr->kind == ExprKind::Tuple || expr->kind == ExprKind::List) &&
                               std::ranges::none_of(expr->operands, is_starred);
      for (std::size_t i = 0; i < tuple->items->size(); ++i) {
        add_outputs((*tuple->items)[i], written_out ? &expression(expr->operands[i]) : nullptr, out_dtype);
      }
      return;
    }
    const auto* tensor = value.as<Traced>();
    if (tensor == nullptr) builder_.fail(fmt::format("an output must be a tensor, but one is {}", describe(value)));
    if (graph_.outputs.size() == kMaxOutputs)
      builder_.fail(fmt::format("the program has more outputs than the limit of {}", kMaxOutputs));
    graph_.outputs.push_back({builder_.read(*tensor), output_type(*tensor, out_dtype),
                              expr != nullptr && expr->kind == ExprKind::Name ? expr->text : ""});
  }

  // An output with no name, or with an earlier one's, is named by its position.
  void name_outputs() {
    std::vector<GraphOutput>& outputs = graph_.outputs;
    for (auto output = outputs.begin(); output != outputs.end(); ++output) {
      if (!output->name.empty() && std::ranges::find(outputs, output->name, &GraphOutput::name) == output) continue;
      std::string name = fmt::format("out{}", output - outputs.begin());
      while (std::ranges::count(outputs, name, &GraphOutput::name) > 0) name += '_';
      output->name = std::move(name);
    }
  }

  const Function& function_;
  Graph& graph_;
  Builder builder_;
  std::map<std::string_view, Value> variables_;
};

}  // namespace
}  // namespace tracer

Graph trace(const Function& function, std::span<const Input> inputs, std::optional<DType> out_dtype) {
  if (inputs.size() != function.parameters.size()) {
    throw OperandError(
        fmt::format("the program takes {} inputs, but {} were given", function.parameters.size(), inputs.size()));
  }
  Graph graph{.source = function.source};
  tracer::Interpreter(function, graph).run(inputs, out_dtype);
  simplify(graph);
  const std::vector<int> uses = count_uses(graph);
  NodeId kept = tracer::first_product(graph);
  for (NodeId id = kept; id < std::ssize(uses); ++id) {
    if (graph.nodes[id].kind == NodeKind::MatMul && uses[id] > 0) kept = id;
  }
  remove_dead_nodes(graph, {&kept});
  return graph;
}

}  // namespace epifuse
