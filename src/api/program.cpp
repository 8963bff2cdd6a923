#include "epifuse/program.h"

#include <fmt/format.h>

#include "api/backends.h"
#include "api/call_table.h"
#include "api/operands.h"
#include "api/prepared_call.h"
#include "ir/trace.h"
#include "lang/parser.h"

namespace epifuse {
namespace {

/// How many sets of layouts a program remembers. One that it forgets is planned again, but not compiled again.
constexpr std::size_t kRememberedCalls = 1024;

void check_options(const Options& options) {
  if (options.max_sms < 0) {
    throw Error(fmt::format("max_sms is {}: give a positive count, or 0 for every SM", options.max_sms));
  }
  if (options.out_dtype > DType::Float64) throw Error("out_dtype is not one of the element types");
  if (options.backend > Backend::Cpu) throw Error("backend is not one of the back ends");
}

}  // namespace

class Program::Impl {
 public:
  Impl(std::string_view text, const Options& options) : function_(parse(text)), options_(options) {
    check_options(options);
    check(function_);
    for (const Parameter& parameter : function_.named_parameters()) parameters_.push_back(parameter.name);
  }

  [[nodiscard]] const std::string& name() const { return function_.name; }
  [[nodiscard]] const std::vector<std::string>& parameters() const { return parameters_; }

  [[nodiscard]] bool takes_accum() const { return function_.implicit_parameters > 0; }
  [[nodiscard]] Operands bind(const Arguments& arguments) const { return epifuse::bind(function_, arguments); }

  CallTable::Call prepare(const Operands& operands) {
    if (CallTable::Call call = calls_.find(operands)) return call;
    return calls_.insert(operands, std::make_shared<const PreparedCall>(function_, options_, operands));
  }

  /// For questions about a call, which refuse what running it would.
  CallTable::Call inspect(const Operands& operands) {
    CallTable::Call call = prepare(operands);
    call->check_aliases(operands);
    return call;
  }

 private:
  Function function_;
  Options options_;
  std::vector<std::string> parameters_;
  CallTable calls_{kRememberedCalls};
};

Program::Program(std::string_view text, const Options& options) : impl_(std::make_shared<Impl>(text, options)) {}

const std::string& Program::name() const { return impl_->name(); }

const std::vector<std::string>& Program::parameters() const { return impl_->parameters(); }

bool Program::takes_accum() const { return impl_->takes_accum(); }

std::vector<Tensor> Program::run(const Arguments& arguments, Allocator& allocator, void* stream) const {
  const Operands operands = impl_->bind(arguments);
  return impl_->prepare(operands)->run(operands, allocator, stream);
}

std::vector<OutputType> Program::outputs(const Arguments& arguments) const {
  return impl_->inspect(impl_->bind(arguments))->outputs();
}

std::string Program::explain(const Arguments& arguments, std::string_view arch) const {
  return epifuse::explain(impl_->inspect(impl_->bind(arguments))->compiler(), arch);
}

std::string Program::emit(const Arguments& arguments, Target target, std::string_view arch) const {
  const Operands operands = impl_->bind(arguments);
  return epifuse::emit(impl_->inspect(operands)->compiler(), operands.inputs, target, arch);
}

}  // namespace epifuse
