// How far a correct kernel may stray from the CPU reference, element by element.
//
// No one tolerance is honest for every program: a sum can cancel, exp magnifies, and a comparison can flip. So each
// value gets a slack, which starts as the error that the contract allows the product and each function, and passes
// through a node by running that node again on operands moved by their own slack.
#pragma once

#include <vector>

#include "cpu/array.h"
#include "epifuse/program.h"
#include "ir/problem.h"

namespace epifuse::cli {

/// Both are contiguous, and of the output's shape.
struct Expected {
  /// In its compute type, before the store rounds it.
  cpu::Array value;
  /// float32. It is infinite where the program is too sensitive to tell anything, as at a pole.
  cpu::Array slack;
};

/// One for each output. The problem's operands are on the host.
std::vector<Expected> expected_outputs(const Problem& problem, const Options& options);

}  // namespace epifuse::cli
