#include "ir/tracer/scalars.h"

#include <algorithm>

#include "lang/arithmetic.h"

namespace epifuse::tracer {

Scalar Scalars::argument(int input, const Number& value) {
  unpinned_[input] = value;
  return {value, add({.kind = NumberStep::Kind::Argument, .input = input}), std::uint64_t{1} << input};
}

Scalar Scalars::size(const Traced& tensor, int dim) {
  const Number value = tensor.shape[dim];
  const auto [entry, is_new] = sizes_.try_emplace({tensor.node, dim});
  if (is_new) entry->second = add({.value = value});
  return {value, entry->second};
}

Scalar Scalars::apply(Op op, const std::vector<Scalar>& operands) {
  // An integer's power is an integer or a float, by the sign of the exponent.
  if (op == Op::Pow && !is_float(operands[0].value) && !is_float(operands[1].value)) pin(operands[1]);
  Scalar result;
  std::vector<Number> values;
  for (const Scalar& operand : operands) {
    values.push_back(operand.value);
    result.arguments |= operand.arguments;
  }
  result.value = apply_to_numbers(op, values);
  if (std::ranges::none_of(operands, [](const Scalar& operand) { return operand.step.has_value(); })) return result;

  std::vector<int> steps(operands.size());
  std::ranges::transform(operands, steps.begin(), [this](const Scalar& operand) { return step_of(operand); });
  const auto [entry, is_new] = results_.try_emplace({op, steps});
  if (is_new) entry->second = add({.kind = NumberStep::Kind::Apply, .op = op, .operands = steps});
  result.step = entry->second;
  return result;
}

Number Scalars::pin(const Scalar& scalar) {
  for (auto entry = unpinned_.begin(); entry != unpinned_.end();) {
    const bool used = (scalar.arguments >> entry->first & 1U) != 0;
    if (used) program_.pinned.emplace_back(*entry);
    entry = used ? unpinned_.erase(entry) : std::next(entry);
  }
  return scalar.value;
}

int Scalars::add(NumberStep step) {
  program_.steps.push_back(std::move(step));
  return static_cast<int>(program_.steps.size()) - 1;
}

int Scalars::step_of(const Scalar& scalar) {
  if (scalar.step) return *scalar.step;
  const auto [entry, is_new] = literals_.try_emplace({scalar.value.index(), bits_of(scalar.value)});
  if (is_new) entry->second = add({.value = scalar.value});
  return entry->second;
}

}  // namespace epifuse::tracer
