// A program together with the memory that it runs on.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/graph.h"
#include "ir/product.h"

namespace epifuse {

/// Compilation reads a tensor's `data` only for its remainder by this, so its results serve any call with these
/// layouts.
constexpr int kAlignment = 16;

struct Problem {
  /// As the text has it, with its MatMuls. The CPU interprets this.
  Graph written;
  /// The same with its products joined, which is what kernels are made from.
  Graph graph;
  Product product;
  Device device;
  /// One for each of the function's parameters, with defaults filled in.
  std::vector<Input> inputs;
  /// One for each of `graph.outputs`: the caller's tensor, or the layout of a fresh one.
  std::vector<Tensor> outputs;
  /// Which of them are the caller's. Only these can share memory with an input.
  std::set<int> given_outputs;
  /// One for each of `inputs`.
  std::vector<std::string> input_names;
};

/// The place of the bool tensor named `_only_if`, if the program has one. A call does nothing while that is false. So
/// the device can decide whether a call that repeats an earlier one, into the same outputs, is needed.
std::optional<int> only_if_input(const Problem& problem);

}  // namespace epifuse
