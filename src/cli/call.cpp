#include "cli/call.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iostream>
#include <system_error>

#include "api/operands.h"
#include "cli/input_error.h"
#include "ir/types.h"
#include "lang/limits.h"
#include "lang/parser.h"

namespace epifuse::cli {
namespace {

constexpr std::size_t kFirstInput = 2;

/// Stops a byte past the limit, which is enough for the parser to refuse it.
std::string read_program(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& stream = path == "-" ? std::cin : file;
  std::string text(kMaxTextBytes + 1, '\0');
  stream.read(text.data(), std::ssize(text));
  if (!stream && !stream.eof()) refuse("cannot read the program {}: {}", path, std::generic_category().message(errno));
  text.resize(stream.gcount());
  return text;
}

/// Each position has its own stream of random data, so the order of the NAME=OPERAND words does not matter.
Operand parse_at(std::size_t position, std::string_view name, const std::string& text, std::uint64_t seed) {
  try {
    Operand operand = parse_operand(text, seed * (kFirstInput + kMaxInputs) + position);
    if (position < kFirstInput && !operand.fill) refuse("it is a number, and a product needs two tensors");
    return operand;
  } catch (const InputError& error) {
    refuse("operand {} ({}): {}", name, text, error.what());
  }
}

std::vector<Operand> parse_operands(const Request& request, const Program& program) {
  const std::vector<std::string>& names = program.parameters();
  std::vector<Operand> operands(kFirstInput + names.size());
  operands[0] = parse_at(0, "A", request.a, request.seed);
  operands[1] = parse_at(1, "B", request.b, request.seed);
  for (const std::string& word : request.inputs) {
    const std::size_t equals = word.find('=');
    const auto name = std::ranges::find(names, word.substr(0, equals));
    if (equals == std::string::npos || name == names.end()) {
      refuse("'{}' is not NAME=OPERAND for an input of {}, whose inputs are: {}", word, program.name(),
             names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")));
    }
    const std::size_t position = kFirstInput + (name - names.begin());
    if (!std::holds_alternative<std::monostate>(operands[position].layout)) refuse("{} is given twice", *name);
    operands[position] = parse_at(position, *name, word.substr(equals + 1), request.seed);
  }
  return operands;
}

}  // namespace

Call::Call(const Request& request)
    : text_(read_program(request.program)),
      options_(request.options),
      program_(text_, options_),
      operands_(parse_operands(request, program_)),
      outputs_(program_.outputs(layouts())) {}

Arguments Call::layouts() const {
  Arguments arguments{std::get<Tensor>(operands_[0].layout), std::get<Tensor>(operands_[1].layout)};
  for (std::size_t at = kFirstInput; at < operands_.size(); ++at) arguments.inputs.push_back(operands_[at].layout);
  if (options_.backend != Backend::Cpu) {
    for (Tensor* tensor : tensors_of(arguments)) tensor->device.kind = Device::Kind::Cuda;
  }
  return arguments;
}

Problem Call::problem(const Arguments& arguments) const { return make_problem(parse(text_), options_, arguments); }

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
  std::vector<Tensor*> tensors = {&arguments.a, &arguments.b};
  for (Input& input : arguments.inputs) {
    if (auto* tensor = std::get_if<Tensor>(&input)) tensors.push_back(tensor);
  }
  return tensors;
}

std::size_t bytes_in(const Tensor& dense) { return element_count(dense.shape) * bytes_of(dense.dtype); }

}  // namespace epifuse::cli
