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

/// Checks the operands' layouts and traces `function` on them. The tensors keep their pointers, which may be null.
Problem make_problem(const Function& function, const Options& options, const Arguments& arguments);

/// The arguments with defaults filled in, and with numbers for 0-dim host tensors beside GPU operands, as in PyTorch.
/// Nothing if they need no change, which saves a copy on most calls.
std::optional<Arguments> complete(const Function& function, const Arguments& arguments);

/// Throws an OperandError for a tensor that has elements and no address.
void check_pointers(const Function& function, const Arguments& arguments);

/// Throws an OperandError if a tensor of `out` shares memory with another operand, unless that is an input of the same
/// elements and `can_run_in_place(input, output)`. Tensors with no address are skipped.
void check_overlaps(const Function& function, const Arguments& arguments,
                    const std::function<bool(int, int)>& can_run_in_place);

/// "cpu", "cuda:0".
std::string name_of(Device device);

}  // namespace epifuse
