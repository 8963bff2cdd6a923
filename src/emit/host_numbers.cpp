#include "emit/host_numbers.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>

#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse {
namespace {

using enum Op;

// The patterns set {r} from the operands {a} and {b}, or else run {fail}.
using Patterns = std::map<Op, std::string_view>;

constexpr std::string_view kCheckDivisor = "if ({b} == 0) {fail}\n";
/// Python raises where libm makes a NaN or an infinity out of ordinary numbers.
constexpr std::string_view kCheckReal =
    "\nif (__builtin_isnan({r}) && !__builtin_isunordered((double){a}, (double){b})) {fail}"
    "\nif (__builtin_isinf({r}) && __builtin_isfinite((double){a}) && __builtin_isfinite((double){b})) {fail}";

std::string_view for_any(Op op) {
  static const Patterns patterns = {
      {Div, "{r} = (double){a} / (double){b};"},
      {Maximum, "{r} = {b} > {a} ? {b} : {a};"},
      {Minimum, "{r} = {b} < {a} ? {b} : {a};"},
      {Equal, "{r} = {a} == {b};"},
      {NotEqual, "{r} = {a} != {b};"},
      {Less, "{r} = {a} < {b};"},
      {LessEqual, "{r} = {a} <= {b};"},
      {IsNan, "{r} = !!__builtin_isnan((double){a});"},
      {IsInf, "{r} = !!__builtin_isinf((double){a});"},
      {IsFinite, "{r} = !!__builtin_isfinite((double){a});"},
  };
  return patterns.contains(op) ? patterns.at(op) : "";
}

std::string for_integers(Op op) {
  static const Patterns patterns = {
      {Add, "if (__builtin_add_overflow({a}, {b}, &{r})) {fail}"},
      {Sub, "if (__builtin_sub_overflow({a}, {b}, &{r})) {fail}"},
      {Mul, "if (__builtin_mul_overflow({a}, {b}, &{r})) {fail}"},
      {Neg, "if ({a} == INT64_MIN) {fail}\n{r} = -{a};"},
      {Abs, "if ({a} == INT64_MIN) {fail}\n{r} = {a} < 0 ? -{a} : {a};"},
      {FloorDivide,
       "if ({a} == INT64_MIN && {b} == -1) {fail}\n{r} = {a} / {b} - ({a} % {b} != 0 && ({a} < 0) != ({b} < 0));"},
      {Remainder, "{r} = {b} == -1 ? 0 : {a} % {b};\nif ({r} != 0 && ({r} < 0) != ({b} < 0)) {r} += {b};"},
      // Past 64 factors only the powers of 0, 1 and -1 fit, and those depend on the exponent's parity alone.
      {Pow,
       "if ({b} < 0) {fail}\n{r} = 1;\nfor (int64_t left = {b} > 64 ? 64 + {b} % 2 : {b}; left > 0; --left) {{\n"
       "  if (__builtin_mul_overflow({r}, {a}, &{r})) {fail}\n}}"},
      {And, "{r} = {a} & {b};"},
      {Or, "{r} = {a} | {b};"},
      {Xor, "{r} = {a} ^ {b};"},
      {Not, "{r} = ~{a};"},
      {Floor, "{r} = {a};"},
      {Ceil, "{r} = {a};"},
      {Trunc, "{r} = {a};"},
      {Round, "{r} = {a};"},
  };
  if (!patterns.contains(op)) throw std::logic_error(fmt::format("C has no integer {}", info(op).name));
  return std::string(patterns.at(op));
}

std::string for_floats(Op op) {
  static const Patterns patterns = {
      {Add, "{r} = {a} + {b};"},
      {Sub, "{r} = {a} - {b};"},
      {Mul, "{r} = {a} * {b};"},
      {Neg, "{r} = -{a};"},
      {Abs, "{r} = __builtin_fabs({a});"},
      {FloorDivide,
       "{r} = __builtin_fmod({a}, {b});\n"
       "{r} = __builtin_round(({a} - {r}) / {b}) - ({r} != 0 && ({r} < 0) != ({b} < 0));"},
      {Remainder,
       "{r} = __builtin_fmod({a}, {b});\n"
       "{r} = {r} == 0 ? __builtin_copysign(0, {b}) : ({r} < 0) == ({b} < 0) ? {r} : {r} + {b};"},
  };
  if (patterns.contains(op)) return std::string(patterns.at(op));
  const std::string_view function = op == Round ? "rint" : info(op).name;
  if (op == Floor || op == Ceil || op == Trunc || op == Round) {
    return fmt::format(
        "if (!({{a}} >= (double)INT64_MIN && {{a}} < -(double)INT64_MIN)) {{fail}}\n{{r}} = __builtin_{}({{a}});",
        function);
  }
  return fmt::format("{{r}} = __builtin_{}({{a}}{});{}", function, op == Pow ? ", {b}" : "", kCheckReal);
}

std::string variable(int step) { return fmt::format("n{}", step); }

}  // namespace

HostNumberPrinter::HostNumberPrinter(std::span<const NumberStep> steps, std::span<const Number> values,
                                     std::string on_error)
    : steps_(steps), values_(values), on_error_(std::move(on_error)), defined_(steps.size()) {}

std::string HostNumberPrinter::define(int step, const Supply& supply) {
  if (defined_[step]) return {};
  defined_[step] = true;
  const std::string_view type = is_float(values_[step]) ? "double" : "int64_t";
  if (const std::string given = supply(step); !given.empty()) {
    return fmt::format("  const {} {} = {};\n", type, variable(step), given);
  }
  std::string text;
  for (const int operand : steps_[step].operands) text += define(operand, supply);
  text += fmt::format("  {} {};\n  ", type, variable(step));
  for (const char c : statements(step)) text += c == '\n' ? "\n  " : std::string(1, c);
  return text + '\n';
}

std::string HostNumberPrinter::converted(int step, DType dtype) const {
  const std::string name = variable(step);
  if (dtype == DType::Bool) return name + " != 0";
  if (is_floating(dtype)) return "(float)" + name;
  const int bits = 8 * bytes_of(dtype);
  const bool is_signed = dtype != DType::UInt8;
  std::string wrapped = fmt::format("({}int{}_t){}", is_signed ? "" : "u", bits, name);
  if (!is_float(values_[step])) return wrapped;
  const std::string least = is_signed ? fmt::format("INT{}_MIN", bits) : "0";
  const std::string most = fmt::format("{}INT{}_MAX", is_signed ? "" : "U", bits);
  return fmt::format("{0} != {0} ? 0 : {0} <= (double){1} ? {1} : {0} >= (double){2} ? {2} : {3}", name, least, most,
                     wrapped);
}

bool HostNumberPrinter::needs_libm(std::string_view code) { return code.find("= __builtin_") != std::string::npos; }

std::string HostNumberPrinter::statements(int step) const {
  const NumberStep& self = steps_[step];
  const bool has_float =
      is_float(values_[step]) || std::ranges::any_of(self.operands, [&](int at) { return is_float(values_[at]); });
  std::string pattern(for_any(self.op));
  if (pattern.empty()) pattern = has_float ? for_floats(self.op) : for_integers(self.op);
  if (self.op == Div || self.op == FloorDivide || self.op == Remainder) pattern.insert(0, kCheckDivisor);
  return fmt::format(fmt::runtime(pattern), fmt::arg("r", variable(step)), fmt::arg("a", variable(self.operands[0])),
                     fmt::arg("b", variable(self.operands.back())), fmt::arg("fail", on_error_));
}

}  // namespace epifuse
