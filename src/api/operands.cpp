#include "api/operands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "api/overlap.h"
#include "ir/convert.h"
#include "ir/trace.h"
#include "ir/types.h"
#include "lang/limits.h"
#include "lower/buffer.h"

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
    if (buffer.kind == Buffer::Kind::Input) return fmt::format("input '{}'", function.parameters[buffer.index].name);
    if (buffer.kind == Buffer::Kind::Output) return fmt::format("out[{}]", buffer.index);
    if (buffer.kind == Buffer::Kind::ATail) return "a's second part";
    return buffer.kind == Buffer::Kind::A ? "a" : "b";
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
void for_each_operand(const Function& function, const Arguments& arguments, const Visitor& visit) {
  using enum Buffer::Kind;
  visit(Operand{function, arguments.a, {A}});
  if (arguments.a_tail) visit(Operand{function, *arguments.a_tail, {ATail}});
  visit(Operand{function, arguments.b, {B}});
  for (int index = 0; index < arguments.inputs.size(); ++index) {
    if (const auto* input = std::get_if<Tensor>(&arguments.inputs[index])) visit({function, *input, {Input, index}});
  }
  for (int index = 0; index < arguments.out.size(); ++index) {
    if (const std::optional<Tensor>& out = arguments.out[index]) visit({function, *out, {Output, index}});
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

void check_layout(const Operand& operand, Device device) {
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
  if (tensor.device != device) {
    operand.refuse(fmt::format("is on {}, but a is on {}: move all operands to one device", name_of(tensor.device),
                               name_of(device)));
  }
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

std::vector<Tensor> output_layouts(const Function& function, const Graph& graph, const Arguments& arguments) {
  if (!arguments.out.empty() && arguments.out.size() != graph.outputs.size()) {
    throw OperandError(fmt::format("out has {} entries, but {} returns {}: give a tensor or None for each output",
                                   arguments.out.size(), function.name, graph.outputs.size()));
  }
  std::vector<Tensor> layouts;
  for (int index = 0; index < graph.outputs.size(); ++index) {
    const GraphOutput& output = graph.outputs[index];
    const Shape& shape = graph.nodes[output.node].shape;
    const std::optional<Tensor> given = arguments.out.empty() ? std::nullopt : arguments.out[index];
    if (given) check_out({function, *given, {Buffer::Kind::Output, index}}, output, shape);
    layouts.push_back(
        given.value_or(Tensor{nullptr, output.dtype, shape, contiguous_strides(shape), arguments.a.device}));
  }
  return layouts;
}

bool acts_as_number(const Input& input, Device device) {
  const auto* tensor = std::get_if<Tensor>(&input);
  return tensor != nullptr && tensor->shape.empty() && tensor->device.kind == Device::Kind::Cpu &&
         device.kind != Device::Kind::Cpu;
}

}  // namespace

std::string name_of(Device device) {
  return device.kind == Device::Kind::Cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

std::optional<Arguments> complete(const Function& function, const Arguments& arguments) {
  const Device device = arguments.a.device;
  const std::size_t count = function.parameters.size();
  const auto is_ready = [&](const Input& input) {
    return !std::holds_alternative<std::monostate>(input) && !acts_as_number(input, device);
  };
  if (arguments.inputs.size() == count && std::ranges::all_of(arguments.inputs, is_ready)) return std::nullopt;
  if (arguments.inputs.size() > count) {
    throw OperandError(
        fmt::format("{} takes {} inputs besides accum, but got {}", function.name, count, arguments.inputs.size()));
  }

  Arguments completed = arguments;
  completed.inputs.resize(count);
  for (std::size_t index = 0; index < count; ++index) {
    Input& input = completed.inputs[index];
    if (is_ready(input)) continue;
    const Parameter& parameter = function.parameters[index];
    if (const auto* scalar = std::get_if<Tensor>(&input)) {
      // A layout with no data has no value, and any of its type will do.
      input = scalar->data != nullptr ? load_number(scalar->data, scalar->dtype) : cast(true, scalar->dtype);
    } else if (parameter.default_value) {
      input = *parameter.default_value;
    } else {
      throw OperandError(fmt::format("input '{}' of {} is missing, and has no default", parameter.name, function.name));
    }
  }
  return completed;
}

Problem make_problem(const Function& function, const Options& options, const Arguments& arguments) {
  const Arguments completed = complete(function, arguments).value_or(arguments);
  for_each_operand(function, completed, [&](const Operand& operand) { check_layout(operand, completed.a.device); });
  Problem problem{.product = make_product(completed.a, completed.b, completed.a_tail), .inputs = completed.inputs};
  problem.graph = trace(function, problem.product, problem.inputs, options.out_dtype);
  problem.outputs = output_layouts(function, problem.graph, completed);
  for (int index = 0; index < std::ssize(completed.out); ++index) {
    // CUTLASS writes all outputs in one kernel, so it cannot put the fresh ones first.
    if (completed.out[index] || options.backend == Backend::Cutlass) problem.given_outputs.insert(index);
  }
  for (const Parameter& parameter : function.parameters) problem.input_names.push_back(parameter.name);
  return problem;
}

void check_pointers(const Function& function, const Arguments& arguments) {
  for_each_operand(function, arguments, [](const Operand& operand) {
    if (operand.tensor.data == nullptr && element_count(operand.tensor.shape) > 0) operand.refuse("has no data");
  });
}

void check_overlaps(const Function& function, const Arguments& arguments,
                    const std::function<bool(int, int)>& can_run_in_place) {
  for (int index = 0; index < arguments.out.size(); ++index) {
    const std::optional<Tensor>& given = arguments.out[index];
    if (!given || given->data == nullptr) continue;
    const Operand out{function, *given, {Buffer::Kind::Output, index}};
    for_each_operand(function, arguments, [&](const Operand& other) {
      if (other.buffer >= out.buffer || other.tensor.data == nullptr) return;
      if (other.buffer.kind == Buffer::Kind::Input && same_elements(out.tensor, other.tensor)) {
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
