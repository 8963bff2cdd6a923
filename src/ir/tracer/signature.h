// A function's parameters, and the matching of a call's arguments to them.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ir/tracer/value.h"
#include "lang/source.h"

namespace epifuse::tracer {

struct Formal {
  /// Its keyword, and then any others that it answers to.
  std::vector<std::string_view> names;
  std::optional<Value> default_value;
  /// Takes all the remaining positional arguments, or one tuple.
  bool variadic = false;
  bool keyword_only = false;
};

class Signature {
 public:
  /// `text` is written as in Python, with `|` between a parameter's keywords: "input, other|value=0, *, alpha=1".
  Signature(std::string_view function, std::string_view text);

  [[nodiscard]] std::string_view function() const { return function_; }
  [[nodiscard]] const std::vector<Formal>& formals() const { return formals_; }

  /// For each argument, the positional ones first, the formal that takes it. Fails at `where` if they do not fit.
  [[nodiscard]] std::vector<std::size_t> match(std::size_t positional, std::span<const std::string_view> keywords,
                                               const Source& source, Location where) const;

 private:
  std::string_view function_;
  std::string_view text_;
  std::vector<Formal> formals_;
};

}  // namespace epifuse::tracer
