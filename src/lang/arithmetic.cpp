#include "lang/arithmetic.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include "lang/unicode.h"

namespace epifuse {
namespace {

using Integer = std::int64_t;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

[[noreturn]] void overflow() { throw ArithmeticError("the integer does not fit in 64 bits"); }

Integer times(Integer a, Integer b) {
  Integer product = 0;
  if (__builtin_mul_overflow(a, b, &product)) overflow();
  return product;
}

Integer integer_power(Integer base, Integer exponent) {
  Integer result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = times(result, base);
    if (exponent > 1) base = times(base, base);
  }
  return result;
}

Integer shifted(Operator op, Integer value, Integer count) {
  if (count < 0) throw ArithmeticError("a shift's count cannot be negative");
  if (op == Operator::ShiftRight) return value >> std::min<Integer>(count, 63);
  for (; count > 0 && value != 0; --count) value = times(value, 2);
  return value;
}

Integer to_integer(double whole) {
  if (!std::isfinite(whole)) throw ArithmeticError("infinity and NaN have no integer value");
  if (whole < -0x1p63 || whole >= 0x1p63) overflow();
  return static_cast<Integer>(whole);
}

// Python raises where C quietly makes a NaN or an infinity.
double checked(double result, double a, double b = 0) {
  if (std::isnan(result) && !std::isnan(a) && !std::isnan(b)) throw ArithmeticError("the result is not a real number");
  if (std::isinf(result) && std::isfinite(a) && std::isfinite(b)) throw ArithmeticError("the result is infinite");
  return result;
}

double float_remainder(double a, double b) {
  const double remainder = std::fmod(a, b);
  if (remainder == 0) return std::copysign(0.0, b);
  return (remainder < 0) == (b < 0) ? remainder : remainder + b;
}

Number on_floats(Operator op, double a, double b) {
  switch (op) {
    case Operator::Add:
      return a + b;
    case Operator::Subtract:
      return a - b;
    case Operator::Multiply:
      return a * b;
    case Operator::Divide:
      return a / b;
    case Operator::FloorDivide: {
      const double remainder = std::fmod(a, b);
      return std::round((a - remainder) / b) - (remainder != 0 && (remainder < 0) != (b < 0) ? 1 : 0);
    }
    case Operator::Remainder:
      return float_remainder(a, b);
    case Operator::Power:
      return checked(std::pow(a, b), a, b);
    default:
      throw ArithmeticError("'&', '|', '^', '~', '<<' and '>>' need integers or bools");
  }
}

Number on_integers(Operator op, Integer a, Integer b) {
  Integer result = 0;
  switch (op) {
    case Operator::Add:
      if (__builtin_add_overflow(a, b, &result)) overflow();
      return result;
    case Operator::Subtract:
      if (__builtin_sub_overflow(a, b, &result)) overflow();
      return result;
    case Operator::Multiply:
      return times(a, b);
    case Operator::FloorDivide:
      return b == -1 ? times(a, b) : a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
    case Operator::Remainder:
      result = b == -1 ? 0 : a % b;
      return result != 0 && (result < 0) != (b < 0) ? result + b : result;
    case Operator::And:
      return a & b;
    case Operator::Or:
      return a | b;
    case Operator::Xor:
      return a ^ b;
    case Operator::ShiftLeft:
    case Operator::ShiftRight:
      return shifted(op, a, b);
    default:
      if (op == Operator::Power && b >= 0) return integer_power(a, b);
      return on_floats(op, static_cast<double>(a), static_cast<double>(b));
  }
}

std::partial_ordering compare(const Number& a, const Number& b) {
  if (is_float(a) || is_float(b)) return as_double(a) <=> as_double(b);
  return as_integer(a) <=> as_integer(b);
}

Number binary(Operator op, const Number& a, const Number& b) {
  switch (op) {
    case Operator::Equal:
      return std::is_eq(compare(a, b));
    case Operator::NotEqual:
      return std::is_neq(compare(a, b));
    case Operator::Less:
      return std::is_lt(compare(a, b));
    case Operator::LessEqual:
      return std::is_lteq(compare(a, b));
    case Operator::Greater:
      return std::is_gt(compare(a, b));
    case Operator::GreaterEqual:
      return std::is_gteq(compare(a, b));
    case Operator::MatMul:
      throw ArithmeticError("'@' multiplies tensors, not numbers");
    default:
      break;
  }
  const bool divides = op == Operator::Divide || op == Operator::FloorDivide || op == Operator::Remainder;
  if (divides && as_double(b) == 0) throw ArithmeticError("division by zero");
  if (is_float(a) || is_float(b)) return on_floats(op, as_double(a), as_double(b));
  const Number result = on_integers(op, as_integer(a), as_integer(b));
  const bool logical = op == Operator::And || op == Operator::Or || op == Operator::Xor;
  if (logical && std::holds_alternative<bool>(a) && std::holds_alternative<bool>(b)) return as_integer(result) != 0;
  return result;
}

struct RealFunction {
  std::string_view path;
  double (*function)(double);
};

constexpr auto kRealFunctions = std::to_array<RealFunction>({
    {"float", [](double x) { return x; }},
    {"math.fabs", std::fabs},
    {"math.sqrt", std::sqrt},
    {"math.exp", std::exp},
    {"math.exp2", std::exp2},
    {"math.expm1", std::expm1},
    {"math.log", std::log},
    {"math.log2", std::log2},
    {"math.log1p", std::log1p},
    {"math.sin", std::sin},
    {"math.cos", std::cos},
    {"math.tanh", std::tanh},
    {"math.erf", std::erf},
});

constexpr auto kRoundings = std::to_array<RealFunction>({
    {"int", std::trunc},
    {"round", std::nearbyint},
    {"math.trunc", std::trunc},
    {"math.floor", std::floor},
    {"math.ceil", std::ceil},
});

std::optional<Number> call_on_one(std::string_view path, const Number& number) {
  const double x = as_double(number);
  for (const auto& [name, function] : kRealFunctions) {
    if (name == path) return checked(function(x), x);
  }
  for (const auto& [name, function] : kRoundings) {
    if (name == path) return is_float(number) ? to_integer(function(x)) : as_integer(number);
  }
  if (path == "abs") return operate(std::signbit(x) ? Operator::Minus : Operator::Plus, {&number, 1});
  if (path == "math.isnan") return std::isnan(x);
  if (path == "math.isinf") return std::isinf(x);
  if (path == "math.isfinite") return std::isfinite(x);
  return std::nullopt;
}

[[noreturn]] void not_a_number(std::string_view text) { throw ArithmeticError(in_quotes(text) + " is not a number"); }

// In lower case, without the underscores that stand between digits; any other is left to spoil the number.
std::string plain_digits(std::string_view text) {
  // Python's limit for integers. It keeps many calls of `float` on one long string quick.
  constexpr std::size_t kMostDigits = 4300;
  if (text.size() > kMostDigits) not_a_number(text);
  const bool hexadecimal = text.find_first_of("xX") != std::string_view::npos;
  const auto is_digit = [&](std::size_t at) {
    const int c = at < text.size() ? static_cast<unsigned char>(text[at]) : 0;
    return hexadecimal ? std::isxdigit(c) != 0 : std::isdigit(c) != 0;
  };
  std::string digits;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const bool after_prefix = digits == "0x" || digits == "0o" || digits == "0b";
    if (text[at] == '_' && (is_digit(at - 1) || after_prefix) && is_digit(at + 1)) continue;
    digits += static_cast<char>(std::tolower(static_cast<unsigned char>(text[at])));
  }
  return digits;
}

}  // namespace

double as_double(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

std::int64_t as_integer(const Number& number) {
  if (const bool* flag = std::get_if<bool>(&number)) return *flag ? 1 : 0;
  return std::get<std::int64_t>(number);
}

bool is_float(const Number& number) { return std::holds_alternative<double>(number); }

double read_float(std::string_view text) {
  std::string digits = plain_digits(text);
  digits.erase(digits.find_last_not_of(' ') + 1).erase(0, digits.find_first_not_of(' '));
  if (digits.starts_with('+')) digits.erase(0, 1);
  double value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (digits.empty() || end != digits.data() + digits.size()) not_a_number(text);
  if (error != std::errc::result_out_of_range) return value;
  const double magnitude = digits.find("e-") == std::string::npos ? kInfinity : 0.0;
  return digits.starts_with('-') ? -magnitude : magnitude;
}

Number read_literal(std::string_view text) {
  const bool negative = text.starts_with('-');
  std::string digits = plain_digits(text.substr(negative ? 1 : 0));
  const int base = digits.starts_with("0x") ? 16 : digits.starts_with("0o") ? 8 : digits.starts_with("0b") ? 2 : 10;
  if (base == 10 && digits.find_first_of(".e") != std::string::npos) return read_float(text);
  if (base == 10 && digits.starts_with('0') && digits.find_first_not_of('0') != std::string::npos) not_a_number(text);
  digits.replace(0, base == 10 ? 0 : 2, negative ? "-" : "");
  Integer value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  if (digits.empty() || end != digits.data() + digits.size()) not_a_number(text);
  if (error == std::errc::result_out_of_range) overflow();
  return value;
}

std::optional<Number> find_constant(std::string_view path) {
  if (!path.starts_with("math.") && !path.starts_with("torch.")) return std::nullopt;
  const std::string_view name = path.substr(path.find('.') + 1);
  if (name == "pi") return std::numbers::pi;
  if (name == "tau") return 2 * std::numbers::pi;
  if (name == "e") return std::numbers::e;
  if (name == "inf") return kInfinity;
  if (name == "nan") return std::numeric_limits<double>::quiet_NaN();
  return std::nullopt;
}

Number operate(Operator op, std::span<const Number> operands) {
  const Number& first = operands.front();
  if (op == Operator::Plus) return is_float(first) ? first : as_integer(first);
  if (op == Operator::Minus) return is_float(first) ? Number(-as_double(first)) : times(as_integer(first), -1);
  if (op == Operator::Invert) return binary(Operator::Xor, first, Integer{-1});
  return binary(op, first, operands[1]);
}

std::optional<Number> call_on_numbers(std::string_view path, std::span<const Number> arguments) {
  if (arguments.size() == 1) return call_on_one(path, arguments[0]);
  if (arguments.size() != 2) return std::nullopt;
  const Number& a = arguments[0];
  const Number& b = arguments[1];
  if (path == "pow") return binary(Operator::Power, a, b);
  if (path == "math.pow") return on_floats(Operator::Power, as_double(a), as_double(b));
  if (path != "max" && path != "min") return std::nullopt;
  const Number& chosen = (path == "max" ? std::is_gt(compare(b, a)) : std::is_lt(compare(b, a))) ? b : a;
  // The result's type follows from the operands' types alone, because a graph's types are built on it.
  if (a.index() == b.index()) return chosen;
  return is_float(a) || is_float(b) ? Number(as_double(chosen)) : as_integer(chosen);
}

}  // namespace epifuse
