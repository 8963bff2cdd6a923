// Python's arithmetic on numbers as C, for generated entries that must compute on the host what ir/numbers.h does here.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/numbers.h"

namespace epifuse {

/// Step i becomes the variable `ni`: a double if its value is a float, and else an int64_t. The code is C99 with GCC's
/// builtins, and valid C++ too.
class HostNumberPrinter {
 public:
  /// The expression of a step whose value the caller supplies, or empty for an Apply step that is to be computed.
  using Supply = std::function<std::string(int step)>;

  /// `values` are the steps' at some arguments, which shows their types. `on_error` is the statement that runs where
  /// Python would raise.
  HostNumberPrinter(std::span<const NumberStep> steps, std::span<const Number> values, std::string on_error);

  /// The statements that define `step`, and those of its operands that no earlier call has defined.
  std::string define(int step, const Supply& supply);

  /// The step's value converted to a compute type, as `cast` converts it.
  [[nodiscard]] std::string converted(int step, DType dtype) const;

  /// Whether such statements call libm.
  static bool needs_libm(std::string_view code);

 private:
  [[nodiscard]] std::string statements(int step) const;

  std::span<const NumberStep> steps_;
  std::span<const Number> values_;
  std::string on_error_;
  std::vector<bool> defined_;
};

}  // namespace epifuse
