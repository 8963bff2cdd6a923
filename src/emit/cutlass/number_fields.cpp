#include "emit/cutlass/number_fields.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cmath>
#include <limits>

#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse::evt {
namespace {

struct SizeField {
  Extent extent;
  std::string_view name;
  std::int64_t example;
};

std::string exact_literal(const Number& value) {
  if (!is_float(value)) {
    const std::int64_t integer = as_integer(value);
    return integer == std::numeric_limits<std::int64_t>::min() ? "INT64_MIN" : fmt::to_string(integer);
  }
  const double real = as_double(value);
  if (std::isnan(real)) return "NAN";
  return std::isinf(real) ? (real < 0 ? "-HUGE_VAL" : "HUGE_VAL") : fmt::format("{:#}", real);
}

}  // namespace

NumberFields::NumberFields(const Problem& problem, std::span<const std::string> parameters, Epilogue& epilogue,
                           Namer namer)
    : steps_(problem.graph.numbers.steps),
      values_(evaluate(problem.graph.numbers, problem.inputs)),
      parameters_(parameters),
      epilogue_(epilogue),
      namer_(std::move(namer)),
      printer_(steps_, values_, "return false;") {}

int NumberFields::add(const Node& node) {
  const bool needs_no_care = is_floating(node.dtype) || (bytes_of(node.dtype) >= 4 && !is_float(values_[node.index]));
  if (steps_[node.index].kind == NumberStep::Kind::Argument && needs_no_care) {
    return argument_field(node.index, is_floating(node.dtype));
  }
  const std::pair key(node.index, node.dtype);
  if (!computed_.contains(key)) {
    const std::string statements = printer_.define(node.index, [this](int step) { return supply(step); });
    const std::string field = namer_("computed");
    epilogue_.computation +=
        fmt::format("{}  {} = {};\n", statements, field, printer_.converted(node.index, node.dtype));
    computed_[key] = static_cast<int>(epilogue_.numbers.size());
    epilogue_.numbers.push_back({node.index, node.dtype, field, true});
  }
  return computed_[key];
}

/// An argument has one field, which is a double unless its example is an integer and some use needs that.
int NumberFields::argument_field(int step, bool is_read_as_float) {
  const auto [entry, is_new] = arguments_.try_emplace(step, epilogue_.numbers.size());
  if (is_new) {
    epilogue_.numbers.push_back({step, DType::Float64, namer_("in_" + parameters_[steps_[step].input])});
  }
  if (!is_read_as_float && !is_float(values_[step])) epilogue_.numbers[entry->second].dtype = DType::Int64;
  return entry->second;
}

std::string NumberFields::supply(int step) {
  const NumberStep& self = steps_[step];
  if (self.kind == NumberStep::Kind::Apply) return {};
  if (self.kind == NumberStep::Kind::Argument) {
    const std::string& field = epilogue_.numbers[argument_field(step, false)].field;
    return std::holds_alternative<bool>(values_[step]) ? field + " != 0" : field;
  }
  return self.extents ? size_expression(as_integer(self.value), *self.extents) : exact_literal(self.value);
}

/// A size that is not a product of whole extents, such as one of two batch dims, is a literal. The entry then takes
/// only the example's values of the extents that it may depend on. So it does for an extent of 1, which leaves no trace
/// in the visitors.
std::string NumberFields::size_expression(std::int64_t size, unsigned extents) {
  const std::array<SizeField, 4> fields = {{{kExtentM, "m", epilogue_.sizes[kM]},
                                            {kExtentN, "n", epilogue_.sizes[kN]},
                                            {kExtentBatch, "batch", epilogue_.sizes[kBatch]},
                                            {kExtentK, "k", epilogue_.k}}};
  std::vector<std::string_view> factors;
  std::int64_t product = 1;
  for (const SizeField& field : fields) {
    if ((extents & field.extent) == 0) continue;
    factors.push_back(field.name);
    product *= field.example;
  }
  if (product == size && size > 1) return fmt::to_string(fmt::join(factors, " * "));

  for (const SizeField& field : fields) {
    const bool may_matter = extents != 0 ? (extents & field.extent) != 0 : size > 1 || field.example == 1;
    if (!may_matter || (fixed_ & field.extent) != 0) continue;
    fixed_ |= field.extent;
    epilogue_.computation += fmt::format(
        "  if ({} != {}) return false;  // The program reads a size that depends on it.\n", field.name, field.example);
  }
  return fmt::to_string(size);
}

}  // namespace epifuse::evt
