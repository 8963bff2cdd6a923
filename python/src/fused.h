// A Program called with Python's arguments.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "adapter.h"
#include "epifuse/program.h"
#include "plan/estimate.h"

namespace epifuse::python {

/// Each call takes `a` and `b`, if the program has `accum`, and inputs by position, and inputs and `out` by keyword.
/// The GIL is released while the Program works.
class Fused {
 public:
  /// `origin`, if not empty, is the file that `text` came from, for ProgramErrors to name.
  Fused(std::string_view text, const Options& options, std::string origin);

  [[nodiscard]] const Program& program() const { return program_; }

  /// One tensor, or a tuple of several.
  [[nodiscard]] nb::object run(const nb::tuple& args, const nb::dict& kwargs) const;

  /// `run` for generated code, which spares the calls into Python that guard against a user's mistakes. The tensors
  /// are plain ones of one framework, the first input is on the call's device, and `out` has one or None for each
  /// output.
  void launch(const nb::tuple& inputs, const nb::tuple& out) const;

  [[nodiscard]] std::vector<OutputType> outputs(const nb::tuple& args, const nb::dict& kwargs) const;
  /// The same from the text alone, whether or not one kernel can run it.
  [[nodiscard]] std::vector<OutputType> traced_outputs(const nb::tuple& args, const nb::dict& kwargs) const;
  [[nodiscard]] std::string explain(const nb::tuple& args, const nb::dict& kwargs, std::string_view arch) const;
  [[nodiscard]] std::string emit(const nb::tuple& args, const nb::dict& kwargs, Target target,
                                 std::string_view arch) const;
  [[nodiscard]] Estimate estimate(const nb::tuple& args, const nb::dict& kwargs, std::string_view arch) const;
  /// For tests and profiling: what `EPIFUSE_CONFIG` may name for this call.
  [[nodiscard]] std::vector<std::string> configurations(const nb::tuple& args, const nb::dict& kwargs,
                                                        std::string_view arch) const;
  /// Likewise: the compiler's log for each kernel of this call.
  [[nodiscard]] std::vector<std::string> compiler_logs(const nb::tuple& args, const nb::dict& kwargs,
                                                       std::string_view arch) const;

 private:
  class Call;

  template <class Question>
  auto ask_back_end(Question question, const nb::tuple& args, const nb::dict& kwargs, std::string_view arch) const;

  std::string text_;
  Options options_;
  std::string origin_;
  Program program_;
  /// The Program's parameters, as interned strings.
  std::vector<nb::object> names_;
};

}  // namespace epifuse::python
