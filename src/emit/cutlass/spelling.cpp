#include "emit/cutlass/spelling.h"

#include <fmt/args.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cctype>
#include <cmath>
#include <limits>

#include "ir/convert.h"
#include "ir/types.h"

namespace epifuse::evt {
namespace {

struct TypeNames {
  /// CUTLASS packs an array of bool into bits, so a bool is a byte to it.
  std::string_view element;
  /// Among the device headers' types.
  std::string_view device;
};

// In the order of DType.
constexpr std::array<TypeNames, 12> kTypeNames = {{
    {"uint8_t", "bool"},
    {"uint8_t", "u8"},
    {"int8_t", "i8"},
    {"int16_t", "i16"},
    {"i32", "i32"},
    {"i64", "i64"},
    {"cutlass::float_e4m3_t", "e4m3"},
    {"cutlass::float_e5m2_t", "e5m2"},
    {"cutlass::half_t", "f16"},
    {"cutlass::bfloat16_t", "bf16"},
    {"float", "float"},
    {"double", "double"},
}};

/// CUTLASS's own, where on float it means what we do. Its others differ in NaN or in accuracy.
std::string_view native_functor(Op op) {
  if (op == Op::Add) return "cutlass::plus";
  if (op == Op::Sub) return "cutlass::minus";
  return op == Op::Mul ? "cutlass::multiplies" : "";
}

std::string camel_case(std::string_view words) {
  std::string name;
  for (std::size_t at = 0; at < words.size(); ++at) {
    const bool starts_word = at == 0 || words[at - 1] == '_';
    if (words[at] != '_') name += starts_word ? static_cast<char>(std::toupper(words[at])) : words[at];
  }
  return name;
}

}  // namespace

std::string_view element_type(DType dtype) { return kTypeNames.at(static_cast<std::size_t>(dtype)).element; }

std::string_view value_type(DType dtype) { return kTypeNames.at(static_cast<std::size_t>(dtype)).device; }

bool is_wide(DType dtype) { return dtype == DType::Int32 || dtype == DType::Int64; }

std::string_view carried_type(DType dtype) { return is_wide(dtype) ? value_type(dtype) : "float"; }

std::string literal(const Number& value, DType dtype) {
  if (is_wide(dtype)) {
    const std::int64_t integer = std::get<std::int64_t>(cast(value, dtype));
    // The least has no literal, since its magnitude is too large.
    return integer == std::numeric_limits<std::int64_t>::min() ? "-0x7FFFFFFFFFFFFFFF - 1" : fmt::to_string(integer);
  }
  const auto real = static_cast<float>(std::get<double>(cast(cast(value, dtype), DType::Float32)));
  if (std::isnan(real)) return "kNaN";
  if (std::isinf(real)) return real < 0 ? "-kInfinity" : "kInfinity";
  const std::string digits = fmt::to_string(real);
  return digits + (digits.find_first_of(".e") == std::string::npos ? ".0f" : "f");
}

std::string expression(const Node& value, std::span<const std::string> operands) {
  if (value.kind == NodeKind::Cast) {
    const std::string converted = fmt::format("convert<{}>({})", value_type(value.target), operands[0]);
    return value.target == value.dtype ? converted : fmt::format("widen({})", converted);
  }
  fmt::dynamic_format_arg_store<fmt::format_context> names;
  for (const std::string& operand : operands) names.push_back(operand);
  return fmt::vformat(info(value.op).cuda, names);
}

std::string_view identity_of(Reduction reduction) {
  if (reduction == Reduction::Sum) return "0.0f";
  return reduction == Reduction::Min ? "kInfinity" : "-kInfinity";
}

std::string Functors::of(const Node& value, DType operand) {
  const bool is_cast = value.kind == NodeKind::Cast;
  if (!is_cast && operand == DType::Float32 && !native_functor(value.op).empty()) {
    return std::string(native_functor(value.op));
  }
  std::string name = is_cast ? "To" + camel_case(value_type(value.target)) : camel_case(info(value.op).name);
  if (operand != DType::Float32) name += "Of" + camel_case(value_type(operand));

  std::vector<std::string> names;
  std::vector<std::string> parameters;
  for (std::size_t at = 0; at < value.operands.size(); ++at) {
    const bool is_condition = !is_cast && info(value.op).rule == TypeRule::Select && at == 0;
    names.emplace_back(1, "xyz"[at]);
    parameters.push_back(fmt::format("{} {}", value_type(is_condition ? DType::Bool : operand), names.back()));
  }
  definitions_[name] = fmt::format(
      "template <class T>\nstruct {0} : Elementwise<{0}<T>> {{\n"
      "  EPIFUSE_DEVICE static {1} apply({2}) {{ return {3}; }}\n}};\n\n",
      name, value_type(value.dtype), fmt::join(parameters, ", "), expression(value, names));
  return name;
}

std::string Functors::of(Reduction reduction) {
  if (reduction == Reduction::LogSumExp) return "LogAddExp";
  const Op extremum = reduction == Reduction::Max ? Op::Maximum : Op::Minimum;
  return of({.kind = NodeKind::Pointwise, .operands = {0, 0}, .op = reduction == Reduction::Sum ? Op::Add : extremum},
            DType::Float32);
}

std::string Functors::declarations() const {
  std::string text;
  for (const auto& [name, definition] : definitions_) text += fmt::format("template <class T> struct {};\n", name);
  return text;
}

std::string Functors::definitions() const {
  std::string text;
  for (const auto& [name, definition] : definitions_) text += definition;
  return text;
}

}  // namespace epifuse::evt
