// A program at one set of layouts, on the GPU that its tensors are on.
#pragma once

#include <span>
#include <string>

#include "emit/compiler.h"
#include "epifuse/program.h"
#include "runtime/launcher.h"
#include "runtime/once.h"
#include "runtime/workload.h"

namespace epifuse {

/// Any number of threads may run it at once.
class GpuCall {
 public:
  /// Reads `EPIFUSE_CONFIG` and the tuning record. Kernels are compiled by the first `run`.
  GpuCall(const Compiler& compiler, const Options& options);

  /// The tensors have the layouts and the device of the Compiler's problem. With `tune`, the first call that is not
  /// captured waits for the stream and runs the trials.
  void run(const Arguments& arguments, std::span<const Tensor> outputs, std::span<const Number> numbers,
           Allocator& allocator, cu::Stream stream) const;

 private:
  const Launcher& choose_launcher(const Bindings& call, cu::Stream stream) const;
  [[nodiscard]] std::string tuned_label(const Bindings& call, cu::Stream stream) const;

  const Gpu& gpu_;
  Workload workload_;
  std::optional<std::string> settled_label_;
  mutable Once<Launcher> launcher_;
  /// Serves captures until there has been a chance to tune.
  mutable Once<Launcher> untuned_;
};

}  // namespace epifuse
