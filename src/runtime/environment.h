// Settings that come from the environment.
#pragma once

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

namespace epifuse {

/// Empty if the variable is not set.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Whether `EPIFUSE_LOG`, a list with commas, names `topic`.
inline bool is_logged(const std::string& topic) {
  return ("," + environment("EPIFUSE_LOG") + ",").find("," + topic + ",") != std::string::npos;
}

/// The value of `text` if it is all decimal digits.
inline std::optional<std::uint64_t> parse_count(std::string_view text) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace epifuse
