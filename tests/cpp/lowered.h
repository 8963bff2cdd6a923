// Lowers programs on operands that have layouts and no memory.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "api/operands.h"
#include "ir/types.h"
#include "lang/parser.h"
#include "lower/lower.h"

namespace epifuse {

inline Tensor layout(const Shape& shape, DType dtype = DType::BFloat16) {
  return {nullptr, dtype, shape, contiguous_strides(shape)};
}

/// `body` is the one line of a function of `accum` and of `inputs`, which are named x0, x1 and on.
struct Lowered {
  Lowered(const std::string& body, const Tensor& a, const Tensor& b, const std::vector<Input>& inputs = {}) {
    std::string parameters = "accum";
    for (std::size_t i = 0; i < inputs.size(); ++i) parameters += ", x" + std::to_string(i);
    const Function function = parse("def f(" + parameters + "):\n  " + body + "\n");
    problem = make_problem(function, {}, bind(function, {a, b, inputs}));
    cells = lower(problem);
  }

  /// The product is 512 by 768.
  explicit Lowered(const std::string& body, const std::vector<Input>& inputs = {})
      : Lowered(body, layout({512, 256}), layout({256, 768}), inputs) {}

  Problem problem;
  Cells cells;
};

}  // namespace epifuse
