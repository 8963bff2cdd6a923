// Runs a Graph on the host, a node at a time. It is the reference, so it shares no code with the stages below the
// Graph.
#pragma once

#include <span>

#include "epifuse/tensor.h"
#include "ir/graph.h"

namespace epifuse::cpu {

/// `inputs` has its defaults filled in, and `numbers` is the value of `graph.numbers` on them. Nothing is written
/// before every result is known, so an output may share memory with any operand. Throws a DeviceError if memory runs
/// out, and an OperandError for an index out of bounds.
void interpret(const Graph& graph, std::span<const Input> inputs, std::span<const Number> numbers,
               std::span<const Tensor> outputs);

}  // namespace epifuse::cpu
