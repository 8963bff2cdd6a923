#include "export/number_sketch.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "epifuse/error.h"
#include "export/launch_sketch.h"
#include "ir/convert.h"
#include "ir/types.h"

namespace epifuse::aot {
namespace {

/// Python's `max` of a float and an int is either, by their values, so C holds it, and what is made of it, as a double.
bool keeps_type(Op op) {
  using enum Op;
  return op == Maximum || op == Minimum || op == Add || op == Sub || op == Mul || op == Neg || op == Abs;
}

/// A C expression over {0}, {1} and {2}, or empty. Integers wrap.
std::string pattern_for(Op op, bool on_floats) {
  using enum Op;
  static const std::map<Op, std::string> on_any = {{Div, "(double){0} / (double){1}"},
                                                   {Maximum, "{1} > {0} ? {1} : {0}"},
                                                   {Minimum, "{1} < {0} ? {1} : {0}"},
                                                   {Equal, "{0} == {1}"},
                                                   {NotEqual, "{0} != {1}"},
                                                   {Less, "{0} < {1}"},
                                                   {LessEqual, "{0} <= {1}"},
                                                   {And, "{0} & {1}"},
                                                   {Or, "{0} | {1}"},
                                                   {Xor, "{0} ^ {1}"},
                                                   {Not, "~{0}"}};
  static const std::map<Op, std::string> floats = {{Add, "{0} + {1}"},
                                                   {Sub, "{0} - {1}"},
                                                   {Mul, "{0} * {1}"},
                                                   {Neg, "-{0}"},
                                                   {Abs, "__builtin_fabs({0})"},
                                                   {Pow, "__builtin_pow({0}, {1})"},
                                                   {Round, "__builtin_rint({0})"}};
  static const std::map<Op, std::string> integers = {{Add, "(uint64_t){0} + (uint64_t){1}"},
                                                     {Sub, "(uint64_t){0} - (uint64_t){1}"},
                                                     {Mul, "(uint64_t){0} * (uint64_t){1}"},
                                                     {Neg, "0 - (uint64_t){0}"},
                                                     {Abs, "{0} < 0 ? 0 - (uint64_t){0} : (uint64_t){0}"}};
  static const std::set<Op> in_libm = {Floor, Ceil, Trunc, Sqrt, Exp, Exp2, Expm1,
                                       Log,   Log2, Log1p, Sin,  Cos, Erf,  Tanh};

  if (on_floats && in_libm.contains(op)) return fmt::format("__builtin_{}({{0}})", info(op).name);
  for (const auto* table : {&on_any, on_floats ? &floats : &integers}) {
    if (const auto found = table->find(op); found != table->end()) return found->second;
  }
  return {};
}

std::string c_type(DType dtype) {
  return dtype == DType::Float32 ? "float" : fmt::format("uint{}_t", 8 * bytes_of(dtype));
}

[[noreturn]] void refuse(std::string_view what) {
  throw OperandError(fmt::format(
      "an export cannot compute {} of a number that is passed at run time: pass the result as an input instead", what));
}

}  // namespace

bool is_run_time_number(const Problem& problem, int input) {
  return std::holds_alternative<Number>(problem.inputs[input]) &&
         std::ranges::count(problem.graph.numbers.pinned, input, &std::pair<int, Number>::first) == 0;
}

NumberPrinter::NumberPrinter(const Problem& problem)
    : problem_(problem),
      steps_(problem.graph.numbers.steps),
      values_(evaluate(problem.graph.numbers, problem.inputs)),
      declared_(steps_.size()) {
  for (const NumberStep& step : steps_) {
    varies_.push_back(step.kind == NumberStep::Kind::Argument
                          ? is_run_time_number(problem, step.input)
                          : std::ranges::any_of(step.operands, [&](int operand) { return varies_[operand]; }));
    const bool has_float = std::ranges::any_of(step.operands, [&](int operand) { return is_double_[operand]; });
    is_double_.push_back(std::holds_alternative<double>(values_[is_double_.size()]) ||
                         (has_float && keeps_type(step.op)));
  }
}

void NumberPrinter::put(int offset, const NumberSpec& spec, Sketch& sketch) {
  if (!varies_[spec.index]) {
    std::int64_t bits = 0;
    store_number(&bits, spec.dtype, values_[spec.index]);
    sketch.add(fmt::format("  EFX_PUT({}, uint{}_t, $);\n", offset, 8 * bytes_of(spec.dtype)), {bits});
    return;
  }
  const bool to_bool = spec.dtype == DType::Bool;
  if (is_double_[spec.index] && !is_floating(spec.dtype) && !to_bool) refuse("the cast to an integer");
  declare(spec.index, sketch);
  sketch.add(
      fmt::format("  EFX_PUT({}, {}, n{}{});\n", offset, c_type(spec.dtype), spec.index, to_bool ? " != 0" : ""));
}

void NumberPrinter::declare(int step, Sketch& sketch) {
  if (declared_[step]) return;
  declared_[step] = true;
  const Number& value = values_[step];
  const std::string start = fmt::format("  const {0} n{1} = ({0})", is_double_[step] ? "double" : "int64_t", step);
  if (varies_[step]) {
    for (const int operand : steps_[step].operands) declare(operand, sketch);
    sketch.add(fmt::format("{}({});\n", start, expression(step)));
  } else if (is_double_[step]) {
    sketch.add(start + "efx_double($);\n",
               {std::bit_cast<std::int64_t>(std::get<double>(cast(value, DType::Float64)))});
  } else {
    sketch.add(start + "$;\n", {std::get<std::int64_t>(cast(value, DType::Int64))});
  }
}

std::string NumberPrinter::expression(int step) const {
  const NumberStep& self = steps_[step];
  if (self.kind == NumberStep::Kind::Argument) {
    return fmt::format("call->{}[{}]", is_double_[step] ? "floats" : "integers",
                       slot_of({Buffer::Kind::Input, self.input}, problem_));
  }
  bool on_floats = is_double_[step];
  std::array<std::string, 3> names;
  for (std::size_t i = 0; i < self.operands.size(); ++i) {
    on_floats = on_floats || is_double_[self.operands[i]];
    names.at(i) = fmt::format("n{}", self.operands[i]);
  }
  const std::string pattern = pattern_for(self.op, on_floats);
  if (pattern.empty()) refuse(info(self.op).name);
  return fmt::format(fmt::runtime(pattern), names[0], names[1], names[2]);
}

}  // namespace epifuse::aot
