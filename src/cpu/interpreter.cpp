#include "cpu/interpreter.h"

#include <fmt/format.h>

#include <algorithm>
#include <new>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cpu/array.h"
#include "cpu/block_scales.h"
#include "cpu/compute.h"
#include "cpu/product.h"
#include "cpu/views.h"
#include "epifuse/error.h"
#include "ir/passes.h"
#include "ir/types.h"

namespace epifuse::cpu {
namespace {

Array filled(const Node& node, const Number& value) {
  const Array one = allocate(node.dtype, Shape(node.shape.size(), 1));
  store_number(one.data, one.dtype, value);
  Array result = expand(one, node.shape);
  result.strides.assign(node.shape.size(), 0);
  return result;
}

Array arange(const Node& node) {
  Array result = allocate(DType::Int64, node.shape);
  auto* const first = static_cast<std::int64_t*>(result.data);
  std::iota(first, first + node.shape[0], std::int64_t{0});
  return result;
}

Array rounded(const Array& value, DType dtype) {
  return value.dtype == dtype ? value : cast({.shape = value.shape, .target = dtype}, value);
}

Array cat(const Node& node, const std::vector<Array>& parts) {
  Array result = allocate(node.dtype, node.shape);
  const int dim = node.dims[0];
  std::int64_t start = 0;
  for (const Array& part : parts) {
    copy(part, slice(result, dim, start, 1, part.shape[dim]));
    start += part.shape[dim];
  }
  return result;
}

/// The slice of `whole` that entry `at` of a Gather's or a Scatter's indices names.
Array named_slice(const Graph& graph, const Node& node, const Array& whole, const Array& indices, std::int64_t at) {
  const std::int64_t size = whole.shape[node.dims[0]];
  const auto index = std::get<std::int64_t>(load_number(element_at(indices, at * indices.strides[0]), indices.dtype));
  if (index < node.start || index >= size) {
    throw OperandError(graph.source->report(
        node.location, fmt::format("index {} is out of bounds for a dim whose size is {}", index, size), {}));
  }
  return slice(whole, node.dims[0], index < 0 ? index + size : index, 1, 1);
}

Array gather(const Graph& graph, const Node& node, const Array& from, const Array& indices) {
  Array result = allocate(node.dtype, node.shape);
  for (std::int64_t at = 0; at < indices.shape[0]; ++at) {
    copy(named_slice(graph, node, from, indices, at), slice(result, node.dims[0], at, 1, 1));
  }
  return result;
}

Array scatter(const Graph& graph, const Node& node, const Array& into, const Array& indices, const Array& source) {
  Array result = copy_as(into, node.dtype);
  for (std::int64_t at = 0; at < indices.shape[0]; ++at) {
    copy(slice(source, node.dims[0], at, 1, 1), named_slice(graph, node, result, indices, at));
  }
  return result;
}

Array product(const Graph& graph, const Node& node, const std::vector<Array>& operands) {
  const Array a = rounded(operands[0], node.factor_types[0]);
  const Array b = rounded(operands[1], node.factor_types[1]);
  const bool has_block_scales = !block_scales_of(node).empty();
  const auto by_blocks = [&](const std::optional<Shape>& ends) {
    return multiply_blocks(a, b, operands.rbegin()[1], operands.back(), ends);
  };
  const Ragged axis = ragged_axis(node);
  if (axis == Ragged::None) return has_block_scales ? by_blocks(std::nullopt) : multiply(a, b);

  const std::int64_t size = axis == Ragged::Rows ? a.shape[0] : a.shape.back();
  const Array offsets = copy_as(operands[2], DType::Int64);
  const auto* const first = static_cast<const std::int64_t*>(offsets.data);
  const Shape ends(first, first + offsets.shape[0]);
  for (std::size_t group = 0; group < ends.size(); ++group) {
    if (const std::int64_t start = group > 0 ? ends[group - 1] : 0; ends[group] < start || ends[group] > size) {
      throw OperandError(graph.source->report(
          node.location,
          fmt::format("offs[{}] is {}, but must lie between its group's start, {}, and {}, which is {}", group,
                      ends[group], start, axis == Ragged::Rows ? "the number of rows" : "the inner size", size),
          "offs holds the end of each group: the cumulative sum of their sizes."));
    }
  }
  return has_block_scales ? by_blocks(ends) : multiply_groups(a, b, axis, ends);
}

struct Interpreter {
  const Graph& graph;
  std::span<const Input> inputs;
  std::span<const Number> numbers;

  [[nodiscard]] Array compute(const Node& node, std::vector<Array> operands) const {
    switch (node.kind) {
      case NodeKind::Block:
        throw std::logic_error("the CPU interprets products as they are written");
      case NodeKind::MatMul:
        return product(graph, node, operands);
      case NodeKind::Gather:
        return gather(graph, node, operands[0], operands[1]);
      case NodeKind::Scatter:
        return scatter(graph, node, operands[0], operands[1], operands[2]);
      case NodeKind::Input:
        return {std::get<Tensor>(inputs[node.index])};
      case NodeKind::Constant:
        return filled(node, node.value);
      case NodeKind::Number:
        return filled(node, numbers[node.index]);
      case NodeKind::Arange:
        return arange(node);
      case NodeKind::Pointwise:
        return pointwise(node, std::move(operands));
      case NodeKind::Cast:
        return cast(node, std::move(operands[0]));
      case NodeKind::Reduce:
        return reduce(node, operands[0]);
      case NodeKind::Reshape:
        return reshape(std::move(operands[0]), node.shape);
      case NodeKind::Unpacked:
        return std::move(operands[0]);
      case NodeKind::Expand:
        return expand(std::move(operands[0]), node.shape);
      case NodeKind::Permute:
        return permute(operands[0], node.dims);
      case NodeKind::Slice:
        return slice(std::move(operands[0]), node.dims[0], node.start, node.step, node.shape[node.dims[0]]);
      case NodeKind::Cat:
        break;
    }
    return cat(node, operands);
  }

  /// The value of each output, in memory that is not the caller's.
  [[nodiscard]] std::vector<Array> results() const {
    std::vector<int> uses = count_uses(graph);
    std::vector<Array> values(graph.nodes.size());
    const auto take = [&](NodeId id) { return --uses[id] == 0 ? std::move(values[id]) : values[id]; };

    for (std::size_t id = 0; id < graph.nodes.size(); ++id) {
      if (uses[id] == 0) continue;
      std::vector<Array> operands;
      for (const NodeId operand : graph.nodes[id].operands) operands.push_back(take(operand));
      values[id] = compute(graph.nodes[id], std::move(operands));
    }

    std::vector<Array> results;
    for (const GraphOutput& output : graph.outputs) {
      const Array value = take(output.node);
      results.push_back(value.owner ? value : copy_as(value, compute_type(value.dtype)));
    }
    return results;
  }
};

}  // namespace

void interpret(const Graph& graph, std::span<const Input> inputs, std::span<const Number> numbers,
               std::span<const Tensor> outputs) {
  try {
    const std::vector<Array> results = Interpreter{graph, inputs, numbers}.results();
    for (std::size_t index = 0; index < results.size(); ++index) copy(results[index], outputs[index]);
  } catch (const std::bad_alloc&) {
    const Node& first = *std::ranges::find(graph.nodes, NodeKind::MatMul, &Node::kind);
    throw DeviceError(
        fmt::format("out of host memory: the CPU back end holds whole intermediate values, such as the product, {}. "
                    "Call it on fewer rows at a time, or on a GPU.",
                    describe(first.dtype, first.shape)));
  }
}

}  // namespace epifuse::cpu
