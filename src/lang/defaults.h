// The values of parameters' defaults, which callers need before anything is traced.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>

#include "lang/syntax.h"

namespace epifuse {

class DefaultEvaluator {
 public:
  /// A number, a dotted name, or something else.
  using Known = std::variant<std::monostate, Number, std::string>;

  explicit DefaultEvaluator(const Function& function) : function_(function) {}

  /// Notes an assignment above the `def`, which a default may then name.
  void define(const Statement& constant);
  /// Nothing if the expression is no number.
  [[nodiscard]] std::optional<Number> evaluate(ExprRange range) const;

 private:
  [[nodiscard]] Known follow(ExprRange range) const;
  void assign(ExprId target, const Known& value);

  const Function& function_;
  std::map<std::string, Known> constants_;
};

}  // namespace epifuse
