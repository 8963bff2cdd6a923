#include "ir/numbers.h"

#include <array>
#include <bit>
#include <stdexcept>
#include <string>

#include "epifuse/error.h"
#include "lang/arithmetic.h"

namespace epifuse {
namespace {

constexpr auto kOperators = std::to_array<std::pair<Op, Operator>>({
    {Op::Add, Operator::Add},
    {Op::Sub, Operator::Subtract},
    {Op::Mul, Operator::Multiply},
    {Op::Div, Operator::Divide},
    {Op::FloorDivide, Operator::FloorDivide},
    {Op::Remainder, Operator::Remainder},
    {Op::Pow, Operator::Power},
    {Op::Neg, Operator::Minus},
    {Op::Equal, Operator::Equal},
    {Op::NotEqual, Operator::NotEqual},
    {Op::Less, Operator::Less},
    {Op::LessEqual, Operator::LessEqual},
    {Op::And, Operator::And},
    {Op::Or, Operator::Or},
    {Op::Xor, Operator::Xor},
    {Op::Not, Operator::Invert},
    {Op::ShiftLeft, Operator::ShiftLeft},
    {Op::ShiftRight, Operator::ShiftRight},
});

std::string python_name(Op op) {
  if (op == Op::Maximum) return "max";
  if (op == Op::Minimum) return "min";
  return (op == Op::Abs || op == Op::Round ? "" : "math.") + std::string(info(op).name);
}

Number evaluate_step(const NumberStep& step, std::span<const Number> earlier, std::span<const Input> inputs) {
  if (step.kind == NumberStep::Kind::Known) return step.value;
  if (step.kind == NumberStep::Kind::Argument) return std::get<Number>(inputs[step.input]);
  std::array<Number, 2> operands;
  for (std::size_t i = 0; i < step.operands.size(); ++i) operands.at(i) = earlier[step.operands[i]];
  try {
    return apply_to_numbers(step.op, std::span(operands).first(step.operands.size()));
  } catch (const ArithmeticError& error) {
    throw OperandError(std::string("the program's arithmetic fails on these number arguments: ") + error.what());
  }
}

}  // namespace

Number apply_to_numbers(Op op, std::span<const Number> operands) {
  for (const auto& [primitive, python] : kOperators) {
    if (primitive == op) return operate(python, operands);
  }
  if (const std::optional<Number> result = call_on_numbers(python_name(op), operands)) return *result;
  throw std::logic_error("Python has no " + python_name(op));
}

std::uint64_t bits_of(const Number& number) {
  return is_float(number) ? std::bit_cast<std::uint64_t>(as_double(number))
                          : static_cast<std::uint64_t>(as_integer(number));
}

std::vector<Number> evaluate(const NumberProgram& program, std::span<const Input> inputs) {
  std::vector<Number> values;
  values.reserve(program.steps.size());
  for (const NumberStep& step : program.steps) values.push_back(evaluate_step(step, values, inputs));
  return values;
}

}  // namespace epifuse
