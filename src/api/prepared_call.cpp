#include "api/prepared_call.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>

#include "api/operands.h"
#include "ir/numbers.h"
#include "ir/types.h"

namespace epifuse {
namespace {

void* allocate_output(Allocator& allocator, std::size_t index, const OutputType& type) {
  void* const data = allocator.output(index, type);
  if ((data == nullptr || reinterpret_cast<std::uintptr_t>(data) % kAlignment != 0) && element_count(type.shape) > 0) {
    throw DeviceError(fmt::format("the allocator gave output '{}', {}, {}", type.name, describe(type.dtype, type.shape),
                                  data == nullptr ? "no memory" : "an address that is not aligned to 16 bytes"));
  }
  return data;
}

/// Kernels write only the places that are indexed, so the rest must be there already.
void check_scatters(const Graph& graph, const Operands& operands) {
  for (std::size_t index = 0; index < graph.outputs.size(); ++index) {
    const Node& node = graph.nodes[graph.outputs[index].node];
    if (node.kind != NodeKind::Scatter) continue;
    const auto& input = std::get<Tensor>(operands.inputs[graph.nodes[node.operands[0]].index]);
    const Tensor* out = index < operands.out.size() && operands.out[index] ? &*operands.out[index] : nullptr;
    if (out != nullptr && out->dtype == input.dtype && out->data == input.data && out->strides == input.strides)
      continue;
    throw OperandError(graph.source->report(node.location, "index_copy() writes over its first tensor",
                                            fmt::format("Pass that tensor as out[{}] too.", index)));
  }
}

}  // namespace

PreparedCall::PreparedCall(const Function& function, const Options& options, const Operands& operands)
    : function_(function), compiler_(make_problem(function, options, operands), options) {
  const Problem& problem = compiler_.problem();
  for (std::size_t index = 0; index < problem.outputs.size(); ++index) {
    outputs_.push_back({problem.graph.outputs[index].name, problem.outputs[index].dtype, problem.outputs[index].shape});
  }
}

bool PreparedCall::serves(std::span<const Input> inputs) const {
  return std::ranges::all_of(compiler_.problem().graph.numbers.pinned,
                             [&](const auto& pin) { return std::get<Number>(inputs[pin.first]) == pin.second; });
}

void PreparedCall::check_aliases(const Operands& operands) const {
  check_overlaps(function_, operands, [&](int input, int output) { return compiler_.can_run_in_place(input, output); });
}

std::vector<Tensor> PreparedCall::run(const Operands& operands, Allocator& allocator, void* stream) const {
  check_pointers(function_, operands);
  check_aliases(operands);
  check_scatters(compiler_.problem().graph, operands);
  const std::vector<Number> numbers = evaluate(compiler_.problem().graph.numbers, operands.inputs);
  const Runner& back_end = runner();

  std::vector<Tensor> outputs = compiler_.problem().outputs;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const Tensor* given = !operands.out.empty() && operands.out[index] ? &*operands.out[index] : nullptr;
    outputs[index].data = given != nullptr ? given->data : allocate_output(allocator, index, outputs_[index]);
  }
  back_end.run({operands.inputs, outputs, numbers}, allocator, stream);
  return outputs;
}

const Runner& PreparedCall::runner() const {
  if (!has_runner_) {
    const std::scoped_lock lock(runner_mutex_);
    if (!runner_) runner_ = make_runner(compiler_);
    has_runner_ = true;
  }
  return *runner_;
}

}  // namespace epifuse
