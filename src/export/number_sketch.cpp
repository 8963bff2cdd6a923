#include "export/number_sketch.h"

#include <fmt/core.h>

#include <algorithm>

#include "export/launch_sketch.h"
#include "ir/convert.h"
#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse::aot {

bool is_run_time_number(const Problem& problem, int input) {
  return std::holds_alternative<Number>(problem.inputs[input]) &&
         std::ranges::count(problem.graph.numbers.pinned, input, &std::pair<int, Number>::first) == 0;
}

NumberPrinter::NumberPrinter(const Problem& problem)
    : problem_(problem),
      values_(evaluate(problem.graph.numbers, problem.inputs)),
      printer_(problem.graph.numbers.steps, values_, "return EFX_ERROR_NUMBER;") {
  for (const NumberStep& step : problem.graph.numbers.steps) {
    varies_.push_back(step.kind == NumberStep::Kind::Argument
                          ? is_run_time_number(problem, step.input)
                          : std::ranges::any_of(step.operands, [&](int operand) { return varies_[operand]; }));
  }
}

void NumberPrinter::compute(const NumberSpec& spec, Sketch& sketch) {
  if (!varies_[spec.index]) return;
  const auto supply = [&](int index) -> std::string {
    const NumberStep& step = problem_.graph.numbers.steps[index];
    const bool is_double = is_float(values_[index]);
    if (!varies_[index]) {
      sketch.integers.push_back(static_cast<std::int64_t>(bits_of(values_[index])));
      return is_double ? "efx_double($)" : "$";
    }
    if (step.kind != NumberStep::Kind::Argument) return {};
    return fmt::format("call->{}[{}]", is_double ? "floats" : "integers",
                       slot_of({Buffer::Kind::Input, step.input}, problem_));
  };
  sketch.text += printer_.define(spec.index, supply);
}

void NumberPrinter::put(int offset, const NumberSpec& spec, Sketch& sketch) const {
  const std::string bits_type = fmt::format("uint{}_t", 8 * bytes_of(spec.dtype));
  if (varies_[spec.index]) {
    sketch.add(fmt::format("  EFX_PUT({}, {}, {});\n", offset, spec.dtype == DType::Float32 ? "float" : bits_type,
                           printer_.converted(spec.index, spec.dtype)));
    return;
  }
  std::int64_t bits = 0;
  store_number(&bits, spec.dtype, values_[spec.index]);
  sketch.add(fmt::format("  EFX_PUT({}, {}, $);\n", offset, bits_type), {bits});
}

}  // namespace epifuse::aot
