#include "ir/tracer/signature.h"

#include <fmt/format.h>

#include <algorithm>

#include "lang/arithmetic.h"
#include "lang/unicode.h"

namespace epifuse::tracer {
namespace {

std::vector<std::string_view> split(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    parts.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), parts.back().size() + separator.size()));
  }
  return parts;
}

Value read_default(std::string_view text) {
  if (text == "None") return None{};
  if (text == "True" || text == "False") return Scalar{text == "True"};
  if (text.starts_with('\'')) return text.substr(1, text.size() - 2);
  return Scalar{read_literal(text)};
}

// PyTorch takes NumPy's keywords as well as its own.
std::string_view own_keyword(std::string_view keyword) {
  return keyword == "axis" ? "dim" : keyword == "keepdims" ? "keepdim" : keyword;
}

}  // namespace

Signature::Signature(std::string_view function, std::string_view text) : function_(function), text_(text) {
  bool keyword_only = false;
  for (std::string_view part : split(text, ", ")) {
    const bool starred = part.starts_with('*');
    if (part != "*") {
      const std::vector<std::string_view> sides = split(part.substr(starred ? 1 : 0), "=");
      formals_.push_back({split(sides[0], "|"), sides.size() > 1 ? std::optional(read_default(sides[1])) : std::nullopt,
                          starred, keyword_only});
    }
    keyword_only = keyword_only || starred;
  }
}

std::vector<std::size_t> Signature::match(std::size_t positional, std::span<const std::string_view> keywords,
                                          const Source& source, Location where) const {
  const auto refuse = [&](const std::string& reason) {
    source.fail(where, fmt::format("{}() {}", function_, reason), fmt::format("It is {}({}).", function_, text_));
  };
  std::vector<std::size_t> slots;
  for (std::size_t slot = 0; slots.size() < positional; slot += formals_[slot].variadic ? 0 : 1) {
    if (slot == formals_.size() || formals_[slot].keyword_only) {
      refuse(fmt::format("takes at most {} arguments by position, but got {}", slot, positional));
    }
    slots.push_back(slot);
  }
  for (const std::string_view keyword : keywords) {
    const auto answers = [&](const Formal& formal) {
      return std::ranges::count(formal.names, own_keyword(keyword)) > 0;
    };
    const auto slot = static_cast<std::size_t>(std::ranges::find_if(formals_, answers) - formals_.begin());
    if (slot == formals_.size()) refuse("has no parameter " + in_quotes(keyword));
    if (std::ranges::count(slots, slot) > 0) refuse("got two values for " + in_quotes(keyword));
    slots.push_back(slot);
  }
  for (std::size_t slot = 0; slot < formals_.size(); ++slot) {
    const Formal& formal = formals_[slot];
    if (!formal.default_value && std::ranges::count(slots, slot) == 0)
      refuse("needs a value for " + in_quotes(formal.names[0]));
  }
  return slots;
}

}  // namespace epifuse::tracer
