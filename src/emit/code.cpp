#include "emit/code.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <limits>

#include "lang/arithmetic.h"

namespace epifuse {

void Code::open_loop(std::string_view name, std::string_view end, std::string_view step, bool is_rolled) {
  add(is_rolled ? "#pragma unroll 1" : "#pragma unroll");
  line("for (int {0} = 0; {0} < {1}; {2}) {{", name, end,
       step == "1" ? fmt::format("++{}", name) : fmt::format("{} += {}", name, step));
}

void Code::add(std::string_view text) {
  text_ += text;
  text_ += '\n';
}

bool Code::reads_field_of(std::string_view name) const {
  const std::string access = fmt::format("{}.", name);
  for (std::size_t at = text_.find(access); at != std::string::npos; at = text_.find(access, at + 1)) {
    if (at == 0 || (std::isalnum(static_cast<unsigned char>(text_[at - 1])) == 0 && text_[at - 1] != '_')) return true;
  }
  return false;
}

std::string Code::indented() const {
  std::string result;
  std::size_t depth = 0;
  for (std::string_view rest = text_; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(line.size() + 1);
    if (line.starts_with('}') && depth > 0) --depth;
    if (!line.empty() && !line.starts_with('#')) result.append(2 * depth, ' ');
    result.append(line).push_back('\n');
    if (line.ends_with('{') && !line.starts_with("namespace")) ++depth;
  }
  return result;
}

std::string_view cuda_type(DType dtype) {
  constexpr std::array<std::string_view, 12> kNames = {"bool", "u8",   "i8",  "i16",  "i32",   "i64",
                                                       "e4m3", "e5m2", "f16", "bf16", "float", "double"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::string cuda_literal(const Number& value, DType dtype) {
  if (dtype == DType::Bool) return as_integer(value) != 0 ? "true" : "false";
  if (dtype != DType::Float32) {
    const std::int64_t integer = as_integer(value);
    if (integer == std::numeric_limits<std::int64_t>::min()) return fmt::format("i64({} - 1)", integer + 1);
    return fmt::format("{}({})", cuda_type(dtype), integer);
  }
  const auto real = static_cast<float>(as_double(value));
  if (std::isnan(real)) return "kNaN";
  if (std::isinf(real)) return real > 0 ? "kInfinity" : "-kInfinity";
  const std::string digits = fmt::format("{}", real);
  return digits + (digits.find_first_of(".e") == std::string::npos ? ".0F" : "F");
}

std::string identifier(std::string_view name, int number) {
  constexpr std::size_t kLongest = 32;
  std::string result;
  for (const char character : name.substr(0, kLongest)) {
    const auto lower = static_cast<char>(character >= 'A' && character <= 'Z' ? character - 'A' + 'a' : character);
    const bool may_follow = (lower >= '0' && lower <= '9') || (lower == '_' && !result.ends_with('_'));
    if ((lower >= 'a' && lower <= 'z') || (may_follow && !result.empty())) result += lower;
  }
  if (result.empty()) result += 't';
  return fmt::format("{}{}{}", result, result.ends_with('_') ? "" : "_", number);
}

}  // namespace epifuse
