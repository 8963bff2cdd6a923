#include "ir/problem.h"

#include <algorithm>

#include "ir/types.h"

namespace epifuse {

std::optional<int> only_if_input(const Problem& problem) {
  const auto index = std::ranges::find(problem.input_names, "_only_if") - problem.input_names.begin();
  const Tensor* flag = index < std::ssize(problem.input_names) ? std::get_if<Tensor>(&problem.inputs[index]) : nullptr;
  if (flag == nullptr || flag->dtype != DType::Bool || element_count(flag->shape) != 1) return std::nullopt;
  return static_cast<int>(index);
}

}  // namespace epifuse
