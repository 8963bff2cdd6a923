// From a caller's Arguments to a Problem, with the checks on the way. Tools that need the Problem itself start here.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "epifuse/program.h"
#include "ir/problem.h"
#include "lang/syntax.h"

namespace epifuse {

/// A call's Arguments, as everything behind the API's edge sees them.
struct Operands {
  /// One for each of the function's parameters: a and b if it has `accum`, and then the inputs with their defaults.
  std::vector<Input> inputs;
  std::vector<std::optional<Tensor>> out;
  /// That of the first tensor. As in PyTorch, a 0-dim host tensor does not count, and beside GPU tensors is a number.
  Device device;
};

/// Throws an OperandError if the arguments are too many or too few.
Operands bind(const Function& function, const Arguments& arguments);

/// Checks the operands' layouts and traces `function` on them. The tensors keep their pointers, which may be null.
Problem make_problem(const Function& function, const Options& options, const Operands& operands);

/// Throws an OperandError for a tensor that has elements and no address.
void check_pointers(const Function& function, const Operands& operands);

/// Throws an OperandError if a tensor of `out` shares memory with another operand, unless that is an input of the same
/// elements and `can_run_in_place(input, output)`. Tensors with no address are skipped.
void check_overlaps(const Function& function, const Operands& operands,
                    const std::function<bool(int, int)>& can_run_in_place);

/// "cpu", "cuda:0".
std::string name_of(Device device);

}  // namespace epifuse
