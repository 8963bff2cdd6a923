// The values of parameters' defaults, which callers need before anything is traced.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "lang/syntax.h"

namespace epifuse {

class DefaultEvaluator {
 public:
  explicit DefaultEvaluator(const Function& function) : function_(function) {}

  /// Notes an assignment above the `def`, which a default may then name.
  void define(const Statement& constant);
  /// Nothing if the expression is no number.
  [[nodiscard]] std::optional<Number> evaluate(ExprRange range) const;

 private:
  const Function& function_;
  std::map<std::string, std::optional<Number>> constants_;
};

}  // namespace epifuse
