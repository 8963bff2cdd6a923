#include "fused.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "api/backends.h"
#include "api/operands.h"
#include "ir/trace.h"
#include "lang/parser.h"

namespace epifuse::python {
namespace {

/// Runs `work` without the GIL, and adds the file's name to a ProgramError.
template <class Work>
auto released(const std::string& origin, const Work& work) {
  const nb::gil_scoped_release release;
  try {
    return work();
  } catch (const ProgramError& error) {
    if (origin.empty()) throw;
    throw ProgramError(fmt::format("{}: {}", origin, error.what()), error.line(), error.column());
  }
}

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

bool is_sequence(nb::handle value) { return nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value); }

/// Takes memory from the call's framework. The Program calls it without the GIL.
class FrameworkAllocator final : public Allocator {
 public:
  FrameworkAllocator(const Adapter& adapter, const Device& device) : adapter_(adapter), device_(device) {}

  void* output(std::size_t index, const OutputType& type) override {
    const nb::gil_scoped_acquire acquire;
    auto [tensor, data] = adapter_.empty(type.dtype, type.shape, device_);
    outputs_.resize(std::max(outputs_.size(), index + 1));
    outputs_[index] = std::move(tensor);
    return data;
  }

  // Frameworks reuse memory in stream order, so the workspace may be dropped as soon as the work is queued.
  void* workspace(std::size_t bytes) override {
    const nb::gil_scoped_acquire acquire;
    auto [tensor, data] = adapter_.empty(DType::UInt8, {static_cast<std::int64_t>(bytes)}, device_);
    workspaces_.push_back(std::move(tensor));
    return data;
  }

  [[nodiscard]] nb::handle tensor(std::size_t index) const { return outputs_.at(index); }

 private:
  const Adapter& adapter_;
  Device device_;
  Owners outputs_;
  Owners workspaces_;
};

}  // namespace

/// Python's arguments, bound to the parameters and read.
class Fused::Call {
 public:
  Call(const Fused& fused, const nb::tuple& args, const nb::dict& kwargs, Access access)
      : fused_(fused), access_(access), values_(fused.names_.size()) {
    static const nb::handle a_name = interned("a").release();
    static const nb::handle b_name = interned("b").release();
    bind_positions(args);
    for (const auto& [key, value] : kwargs) bind_keyword(key, value);

    if (fused.program_.takes_accum()) {
      arguments_.a = tensor(args[0], a_name, access);
      arguments_.b = tensor(args[1], b_name, access);
    }
    arguments_.inputs.reserve(values_.size());
    for (std::size_t i = 0; i < values_.size(); ++i) {
      arguments_.inputs.push_back(values_[i] ? input(values_[i], fused.names_[i], access) : Input{});
    }
    if (!leader_) refuse("needs tensors to multiply, and was given none with a dim");
    for (const nb::object& target : targets_) read_target(target);
  }

  [[nodiscard]] const Arguments& arguments() const { return arguments_; }
  [[nodiscard]] const Adapter& adapter() const { return *adapter_; }
  [[nodiscard]] void* stream() const { return stream_; }
  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] nb::handle leader() const { return leader_; }

  /// For when the work is queued: orders it before whatever the other frameworks do next with their memory.
  void give_back() const {
    for (const Adapter* lender : lenders_) lender->take_back(device_, stream_);
  }

  /// The `out=` tensor of an output, or null.
  [[nodiscard]] nb::handle target(std::size_t index) const {
    return index < targets_.size() && !targets_[index].is_none() ? targets_[index].ptr() : nullptr;
  }

 private:
  [[noreturn]] void refuse(std::string_view problem) const {
    const Program& program = fused_.program_;
    std::vector<std::string> names;
    if (program.takes_accum()) names = {"a", "b", "/"};
    names.insert(names.end(), program.parameters().begin(), program.parameters().end());
    throw OperandError(fmt::format("{}({}) {}", program.name(), fmt::join(names, ", "), problem));
  }

  void bind_positions(const nb::tuple& args) {
    const std::size_t unnamed = fused_.program_.takes_accum() ? 2 : 0;
    if (args.size() < unnamed) refuse("takes the operands of a @ b first, by position");
    if (args.size() > unnamed + values_.size()) refuse(fmt::format("was given {} arguments by position", args.size()));
    for (std::size_t i = unnamed; i < args.size(); ++i) values_[i - unnamed] = args[i];
  }

  void bind_keyword(nb::handle key, nb::handle value) {
    const auto& names = fused_.names_;
    auto name = std::ranges::find_if(names, [&](nb::handle known) { return known.is(key); });
    if (name == names.end()) name = std::ranges::find_if(names, [&](nb::handle known) { return known.equal(key); });
    // An input may be named `out` too. It is never a tuple, which tells the two apart.
    if ((name == names.end() || is_sequence(value)) && PyUnicode_CompareWithASCIIString(key.ptr(), "out") == 0) {
      bind_targets(value);
      return;
    }
    if (name == names.end()) refuse(fmt::format("has no input named {}", nb::repr(key).c_str()));
    nb::handle& slot = values_[name - names.begin()];
    if (slot) refuse(fmt::format("was given {} twice", nb::repr(key).c_str()));
    slot = value;
  }

  void bind_targets(nb::handle out) {
    if (is_sequence(out)) {
      for (const nb::handle target : out) targets_.push_back(nb::borrow(target));
    } else if (!out.is_none()) {
      targets_.push_back(nb::borrow(out));
    }
  }

  Input input(nb::handle value, nb::handle name, Access access) {
    if (const auto number = as_number(value, name)) return *number;
    const Adapter& adapter = Adapter::of(value);
    Input read = adapter.input(value, name, access, owners_);
    const Tensor* tensor = std::get_if<Tensor>(&read);
    if (tensor && !leader_ && (!tensor->shape.empty() || tensor->device.kind != Device::Kind::Cpu)) {
      leader_ = value;
      adapter_ = &adapter;
      device_ = tensor->device;
      if (access != Access::Layout) stream_ = adapter.stream(device_);
    }
    if (!tensor || tensor->device.kind != Device::Kind::Cuda || access == Access::Layout) return read;
    const bool foreign = !adapter.same_framework(*adapter_);
    if ((foreign || !adapter.has_streams()) && std::ranges::count(lenders_, &adapter) == 0)
      lenders_.push_back(&adapter);
    if (foreign && tensor->device == device_) {
      if (access == Access::Write) {
        throw OperandError(fmt::format("{} must come from the first tensor's framework, on whose stream it is written",
                                       nb::str(name).c_str()));
      }
      adapter.share(value, stream_);
    }
    return read;
  }

  Tensor tensor(nb::handle value, nb::handle name, Access access) {
    Input read = input(value, name, access);
    if (auto* tensor = std::get_if<Tensor>(&read)) return std::move(*tensor);
    throw OperandError(fmt::format("{} is a number, and must be a tensor", nb::str(name).c_str()));
  }

  void read_target(nb::handle target) {
    auto& out = arguments_.out;
    if (target.is_none()) {
      out.emplace_back();
      return;
    }
    const nb::str name(fmt::format("out[{}]", out.size()).c_str());
    out.emplace_back(tensor(target, name, access_ == Access::Layout ? Access::Layout : Access::Write));
  }

  const Fused& fused_;
  Access access_;
  /// One for each parameter; null where none was given.
  std::vector<nb::handle> values_;
  Owners targets_;
  Owners owners_;
  /// The frameworks whose GPU memory is used on a stream that is not theirs.
  std::vector<const Adapter*> lenders_;
  /// The first tensor that is no host scalar. The call has its framework, device and stream.
  nb::handle leader_;
  const Adapter* adapter_ = nullptr;
  Device device_;
  void* stream_ = nullptr;
  Arguments arguments_;
};

Fused::Fused(std::string_view text, const Options& options, std::string origin)
    : text_(text),
      options_(options),
      origin_(std::move(origin)),
      program_(released(origin_, [&] { return Program(text, options); })) {
  for (const std::string& name : program_.parameters()) names_.push_back(interned(name.c_str()));
}

nb::object Fused::run(const nb::tuple& args, const nb::dict& kwargs) const {
  const Call call(*this, args, kwargs, Access::Read);
  FrameworkAllocator allocator(call.adapter(), call.device());
  const std::size_t count =
      released(origin_, [&] { return program_.run(call.arguments(), allocator, call.stream()).size(); });
  call.give_back();

  const auto result = [&](std::size_t index) {
    const nb::handle target = call.target(index);
    if (!target) return call.adapter().result(allocator.tensor(index), call.leader());
    Adapter::of(target).mark_written(target);
    return nb::borrow(target);
  };
  if (count == 1) return result(0);
  nb::list results;
  for (std::size_t i = 0; i < count; ++i) results.append(result(i));
  return nb::tuple(results);
}

void Fused::launch(const nb::tuple& inputs, const nb::tuple& out) const {
  static const nb::handle name = interned("an operand").release();
  const Adapter& adapter = Adapter::of(inputs[0]);
  Arguments arguments;
  arguments.inputs.reserve(inputs.size());
  for (const nb::handle value : inputs) {
    const std::optional<Number> number = as_number(value, name);
    arguments.inputs.push_back(number ? Input{*number} : Input{adapter.unwrap(value, name, Access::Read)});
  }
  arguments.out.resize(out.size());
  for (std::size_t index = 0; index < out.size(); ++index) {
    if (!out[index].is_none()) arguments.out[index] = adapter.unwrap(out[index], name, Access::Write);
  }
  const Device device = std::get<Tensor>(arguments.inputs[0]).device;
  FrameworkAllocator allocator(adapter, device);
  void* const stream = adapter.stream(device);
  released(origin_, [&] { return program_.run(arguments, allocator, stream).size(); });
}

std::vector<OutputType> Fused::outputs(const nb::tuple& args, const nb::dict& kwargs) const {
  const Call call(*this, args, kwargs, Access::Layout);
  return released(origin_, [&] { return program_.outputs(call.arguments()); });
}

std::vector<OutputType> Fused::traced_outputs(const nb::tuple& args, const nb::dict& kwargs) const {
  const Call call(*this, args, kwargs, Access::Layout);
  return released(origin_, [&] {
    const Function function = parse(text_);
    const Graph graph = trace(function, bind(function, call.arguments()).inputs, options_.out_dtype);
    std::vector<OutputType> types;
    types.reserve(graph.outputs.size());
    for (const auto& [node, dtype, name] : graph.outputs) types.push_back({name, dtype, graph.nodes[node].shape});
    return types;
  });
}

std::string Fused::explain(const nb::tuple& args, const nb::dict& kwargs, std::string_view arch) const {
  const Call call(*this, args, kwargs, Access::Layout);
  return released(origin_, [&] { return program_.explain(call.arguments(), arch); });
}

std::string Fused::emit(const nb::tuple& args, const nb::dict& kwargs, Target target, std::string_view arch) const {
  const Call call(*this, args, kwargs, Access::Layout);
  return released(origin_, [&] { return program_.emit(call.arguments(), target, arch); });
}

template <class Question>
auto Fused::ask_back_end(Question question, const nb::tuple& args, const nb::dict& kwargs,
                         std::string_view arch) const {
  const Call call(*this, args, kwargs, Access::Layout);
  return released(origin_, [&] {
    const Function function = parse(text_);
    return question(Compiler(make_problem(function, options_, bind(function, call.arguments())), options_), arch);
  });
}

Estimate Fused::estimate(const nb::tuple& args, const nb::dict& kwargs, std::string_view arch) const {
  return ask_back_end(epifuse::estimate, args, kwargs, arch);
}

std::vector<std::string> Fused::configurations(const nb::tuple& args, const nb::dict& kwargs,
                                               std::string_view arch) const {
  return ask_back_end(epifuse::configurations, args, kwargs, arch);
}

std::vector<std::string> Fused::compiler_logs(const nb::tuple& args, const nb::dict& kwargs,
                                              std::string_view arch) const {
  return ask_back_end(epifuse::compiler_logs, args, kwargs, arch);
}

}  // namespace epifuse::python
