#include "cli/call.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "api/operands.h"
#include "cli/input_error.h"
#include "ir/types.h"
#include "lang/limits.h"
#include "lang/parser.h"

namespace epifuse::cli {
namespace {

constexpr std::size_t kMostOperands = 2 + kMaxInputs;

std::size_t unnamed_operands(const Program& program) { return program.takes_accum() ? 2 : 0; }

/// Each position has its own stream of random data, so the order of the NAME=OPERAND words does not matter.
Operand parse_at(std::size_t position, std::string_view name, const std::string& text, std::uint64_t seed) {
  try {
    return parse_operand(text, seed * kMostOperands + position);
  } catch (const InputError& error) {
    refuse("operand {} ({}): {}", name, text, error.what());
  }
}

std::vector<Operand> parse_operands(const Request& request, const Program& program) {
  const std::vector<std::string>& names = program.parameters();
  const std::size_t unnamed = unnamed_operands(program);
  if (request.operands.size() < unnamed)
    refuse("{} is required, since accum is A @ B", request.operands.empty() ? "A" : "B");
  std::vector<Operand> operands(unnamed + names.size());
  for (std::size_t position = 0; position < unnamed; ++position) {
    const std::string_view name = position == 0 ? "A" : "B";
    const std::string& word = request.operands[position];
    operands[position] = parse_at(position, name, word, request.seed);
    if (!operands[position].fill)
      refuse("operand {} ({}): it is a number, and a product needs two tensors", name, word);
  }
  for (const std::string& word : std::span(request.operands).subspan(unnamed)) {
    const std::size_t equals = word.find('=');
    const auto name = std::ranges::find(names, word.substr(0, equals));
    if (equals == std::string::npos || name == names.end()) {
      refuse("'{}' is not NAME=OPERAND for an input of {}, whose inputs are: {}", word, program.name(),
             names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")));
    }
    const std::size_t position = unnamed + (name - names.begin());
    if (!std::holds_alternative<std::monostate>(operands[position].layout)) refuse("{} is given twice", *name);
    operands[position] = parse_at(position, *name, word.substr(equals + 1), request.seed);
  }
  return operands;
}

}  // namespace

Call::Call(const Request& request)
    : file_(read_program(request.program, request.options)),
      program_(file_.text, file_.options),
      operands_(parse_operands(request, program_)),
      outputs_(program_.outputs(layouts())) {}

Arguments Call::layouts() const {
  Arguments arguments;
  if (program_.takes_accum())
    arguments = {std::get<Tensor>(operands_[0].layout), std::get<Tensor>(operands_[1].layout)};
  for (std::size_t at = unnamed_operands(program_); at < operands_.size(); ++at)
    arguments.inputs.push_back(operands_[at].layout);
  if (options().backend != Backend::Cpu) {
    for (Tensor* tensor : tensors_of(arguments)) tensor->device.kind = Device::Kind::Cuda;
  }
  return arguments;
}

Operands Call::bind(const Arguments& arguments) const { return epifuse::bind(parse(text()), arguments); }

Problem Call::problem(const Arguments& arguments) const {
  return make_problem(parse(text()), options(), bind(arguments));
}

std::vector<std::filesystem::path> Call::input_paths() const {
  std::vector<std::filesystem::path> paths = {file_.path};
  for (const Operand& operand : operands_) {
    if (!operand.path.empty()) paths.emplace_back(operand.path);
  }
  return paths;
}

HostArguments Call::load() const {
  HostArguments host{layouts()};
  const std::vector<Tensor*> tensors = tensors_of(host.arguments);
  for (const Operand& operand : operands_) {
    if (!operand.fill) continue;
    Tensor& tensor = *tensors[host.memory.size()];
    tensor.data = host.memory.emplace_back(cpu::allocate(tensor.dtype, tensor.shape)).data;
    tensor.device = {};
    operand.fill(tensor.data);
  }
  return host;
}

std::vector<Tensor*> tensors_of(Arguments& arguments) {
  std::vector<Tensor*> tensors;
  if (!arguments.a.shape.empty()) tensors = {&arguments.a, &arguments.b};
  for (Input& input : arguments.inputs) {
    if (auto* tensor = std::get_if<Tensor>(&input)) tensors.push_back(tensor);
  }
  return tensors;
}

std::size_t bytes_in(const Tensor& dense) { return element_count(dense.shape) * bytes_of(dense.dtype); }

}  // namespace epifuse::cli
