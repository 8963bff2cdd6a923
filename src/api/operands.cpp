#include "api/operands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "api/overlap.h"
#include "ir/buffer.h"
#include "ir/convert.h"
#include "ir/join/join.h"
#include "ir/trace.h"
#include "ir/types.h"
#include "lang/limits.h"

namespace epifuse {
namespace {

/// Bounds a tensor's elements and the bytes that it spans, so that sums of a few offsets fit in 64 bits.
constexpr double kExtentLimit = 0x1p60;

/// A tensor of a call, and what messages call it.
struct Operand {
  const Function& function;
  const Tensor& tensor;
  Buffer buffer;

  [[nodiscard]] std::string name() const {
    if (buffer.kind == Buffer::Kind::Output) return fmt::format("out[{}]", buffer.index);
    const std::string& name = function.parameters[buffer.index].name;
    return buffer.index < function.implicit_parameters ? name : fmt::format("input '{}'", name);
  }

  [[nodiscard]] std::string described() const {
    return fmt::format("{} ({} with strides [{}])", name(), describe(tensor.dtype, tensor.shape),
                       fmt::join(tensor.strides, ", "));
  }

  [[noreturn]] void refuse(std::string_view reason) const {
    throw OperandError(fmt::format("{} {}", described(), reason));
  }
};

template <class Visitor>
void for_each_operand(const Function& function, const Operands& operands, const Visitor& visit) {
  using enum Buffer::Kind;
  for (int index = 0; index < operands.inputs.size(); ++index) {
    if (const auto* input = std::get_if<Tensor>(&operands.inputs[index])) visit({function, *input, {Input, index}});
  }
  for (int index = 0; index < operands.out.size(); ++index) {
    if (const std::optional<Tensor>& out = operands.out[index]) visit({function, *out, {Output, index}});
  }
}

bool fits_in_64_bits(const Tensor& tensor) {
  double elements = 1;
  double span = 0;
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    const double size = std::max(static_cast<double>(tensor.shape[dim]), 1.0);
    elements *= size;
    span += (size - 1) * std::abs(static_cast<double>(tensor.strides[dim]));
  }
  return std::max(elements, span * bytes_of(tensor.dtype)) < kExtentLimit;
}

void check_layout(const Operand& operand) {
  const Tensor& tensor = operand.tensor;
  if (tensor.dtype > DType::Float64) throw OperandError(fmt::format("{} has an unknown element type", operand.name()));
  if (tensor.shape.size() != tensor.strides.size()) operand.refuse("needs one stride for each dim");
  if (tensor.shape.size() > kMaxRank) {
    operand.refuse(fmt::format("has rank {}; the limit is {}", tensor.shape.size(), kMaxRank));
  }
  if (std::ranges::any_of(tensor.shape, [](std::int64_t size) { return size < 0; })) {
    operand.refuse("has a negative size");
  }
  if (!fits_in_64_bits(tensor)) operand.refuse("is too large: the limit is 2^60 elements, within 2^60 bytes");
  const int bytes = bytes_of(tensor.dtype);
  if (element_count(tensor.shape) > 0 && reinterpret_cast<std::uintptr_t>(tensor.data) % bytes != 0) {
    operand.refuse(fmt::format("starts at an address that is no multiple of its {}-byte elements: copy it", bytes));
  }
}

std::string_view verb_for(Overlap found) { return found == Overlap::Yes ? "overlaps" : "cannot be shown to avoid"; }

void check_out(const Operand& out, const GraphOutput& output, const Shape& shape) {
  if (out.tensor.shape != shape) {
    out.refuse(fmt::format("does not have the shape of output '{}', [{}]", output.name, fmt::join(shape, ", ")));
  }
  if (const Overlap found = self_overlap(out.tensor); found != Overlap::No) {
    out.refuse(fmt::format("{} itself: each element needs an address of its own", verb_for(found)));
  }
}

std::vector<Tensor> output_layouts(const Function& function, const Graph& graph, const Operands& operands) {
  if (!operands.out.empty() && operands.out.size() != graph.outputs.size()) {
    throw OperandError(fmt::format("out has {} entries, but {} returns {}: give a tensor or None for each output",
                                   operands.out.size(), function.name, graph.outputs.size()));
  }
  std::vector<Tensor> layouts;
  for (int index = 0; index < graph.outputs.size(); ++index) {
    const GraphOutput& output = graph.outputs[index];
    const Shape& shape = graph.nodes[output.node].shape;
    const std::optional<Tensor> given = operands.out.empty() ? std::nullopt : operands.out[index];
    if (given) check_out({function, *given, {Buffer::Kind::Output, index}}, output, shape);
    layouts.push_back(given.value_or(Tensor{nullptr, output.dtype, shape, contiguous_strides(shape), operands.device}));
  }
  return layouts;
}

bool is_host_scalar(const Tensor& tensor) { return tensor.shape.empty() && tensor.device.kind == Device::Kind::Cpu; }

/// The input whose device is the call's; past the end if there is none.
std::size_t leading_tensor(const std::vector<Input>& inputs) {
  const auto leads = [](const Input& input) {
    const auto* tensor = std::get_if<Tensor>(&input);
    return tensor != nullptr && !is_host_scalar(*tensor);
  };
  return static_cast<std::size_t>(std::ranges::find_if(inputs, leads) - inputs.begin());
}

void check_device(const Operand& operand, const Operands& operands) {
  if (operand.tensor.device == operands.device) return;
  const std::size_t leader = leading_tensor(operands.inputs);
  operand.refuse(fmt::format("is on {}, but {} is on {}: move all operands to one device",
                             name_of(operand.tensor.device),
                             leader < operands.inputs.size() ? operand.function.parameters[leader].name : "the call",
                             name_of(operands.device)));
}

}  // namespace

std::string name_of(Device device) {
  return device.kind == Device::Kind::Cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

Operands bind(const Function& function, const Arguments& arguments) {
  const bool takes_accum = function.implicit_parameters > 0;
  if (const std::size_t count = function.named_parameters().size(); arguments.inputs.size() > count) {
    throw OperandError(fmt::format("{} takes {} inputs{}, but got {}", function.name, count,
                                   takes_accum ? " besides accum" : "", arguments.inputs.size()));
  }
  if (!takes_accum && !(arguments.a.shape.empty() && arguments.b.shape.empty())) {
    throw OperandError(
        fmt::format("{} has no accum, so it takes no a and b: pass every operand as an input", function.name));
  }
  Operands operands{.out = arguments.out};
  std::vector<Input>& inputs = operands.inputs;
  inputs.reserve(function.parameters.size());
  if (takes_accum) {
    inputs.emplace_back(arguments.a);
    inputs.emplace_back(arguments.b);
  }
  inputs.insert(inputs.end(), arguments.inputs.begin(), arguments.inputs.end());
  inputs.resize(function.parameters.size());
  if (const std::size_t leader = leading_tensor(inputs); leader < inputs.size()) {
    operands.device = std::get<Tensor>(inputs[leader]).device;
  }

  for (std::size_t index = 0; index < inputs.size(); ++index) {
    Input& input = inputs[index];
    const Parameter& parameter = function.parameters[index];
    const auto* tensor = std::get_if<Tensor>(&input);
    if (tensor != nullptr && is_host_scalar(*tensor) && operands.device.kind != Device::Kind::Cpu) {
      // A layout with no data has no value, and any of its type will do.
      input = tensor->data != nullptr ? load_number(tensor->data, tensor->dtype) : cast(true, tensor->dtype);
    } else if (std::holds_alternative<std::monostate>(input)) {
      if (!parameter.default_value) {
        throw OperandError(
            fmt::format("input '{}' of {} is missing, and has no default", parameter.name, function.name));
      }
      input = *parameter.default_value;
    }
  }
  return operands;
}

Problem make_problem(const Function& function, const Options& options, const Operands& operands) {
  for_each_operand(function, operands, [&](const Operand& operand) {
    check_layout(operand);
    check_device(operand, operands);
  });
  Graph written = trace(function, operands.inputs, options.out_dtype);
  auto [graph, product] = join_products(written, operands.inputs);
  Problem problem{std::move(written), std::move(graph), std::move(product), operands.device, operands.inputs};
  problem.outputs = output_layouts(function, problem.graph, operands);
  for (int index = 0; index < std::ssize(operands.out); ++index) {
    // CUTLASS writes all outputs in one kernel, so it cannot put the fresh ones first.
    if (operands.out[index] || options.backend == Backend::Cutlass) problem.given_outputs.insert(index);
  }
  for (const Parameter& parameter : function.parameters) problem.input_names.push_back(parameter.name);
  return problem;
}

void check_pointers(const Function& function, const Operands& operands) {
  for_each_operand(function, operands, [](const Operand& operand) {
    if (operand.tensor.data == nullptr && element_count(operand.tensor.shape) > 0) operand.refuse("has no data");
  });
}

void check_overlaps(const Function& function, const Operands& operands,
                    const std::function<bool(int, int)>& can_run_in_place) {
  for (int index = 0; index < operands.out.size(); ++index) {
    const std::optional<Tensor>& given = operands.out[index];
    if (!given || given->data == nullptr) continue;
    const Operand out{function, *given, {Buffer::Kind::Output, index}};
    for_each_operand(function, operands, [&](const Operand& other) {
      if (other.buffer >= out.buffer || other.tensor.data == nullptr) return;
      if (other.buffer.kind == Buffer::Kind::Input && other.buffer.index >= function.implicit_parameters &&
          same_elements(out.tensor, other.tensor)) {
        if (element_count(out.tensor.shape) == 0 || can_run_in_place(other.buffer.index, index)) return;
        out.refuse(fmt::format("is also {}, which is read at other positions than those written: pass a copy of it",
                               other.described()));
      }
      if (const Overlap found = overlap(out.tensor, other.tensor); found != Overlap::No) {
        out.refuse(fmt::format("{} {}: an output may share memory only with an input that it replaces exactly",
                               verb_for(found), other.described()));
      }
    });
  }
}

}  // namespace epifuse
