// A program at one set of layouts, on the GPU that its tensors are on.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "compiler/compiler.h"
#include "runtime/launcher.h"
#include "runtime/once.h"
#include "runtime/runner.h"

namespace epifuse {

class GpuRunner final : public Runner {
 public:
  /// Reads `EPIFUSE_CONFIG` and the tuning record. Kernels are compiled by the first `run`.
  explicit GpuRunner(const Compiler& compiler);

  /// With `tune`, the first call that is not captured waits for the stream and runs the trials.
  void run(Bindings call, Allocator& allocator, cu::Stream stream) const override;

 private:
  /// The kernels that are planned for one count of SMs.
  class Launchers {
   public:
    Launchers(const Compiler& compiler, Gpu gpu);

    const Launcher& choose(const Bindings& call, cu::Stream stream) const;

   private:
    [[nodiscard]] std::string tuned_label(const Bindings& call, cu::Stream stream) const;

    const Compiler& compiler_;
    Gpu gpu_;
    std::optional<std::string> settled_label_;
    mutable Once<Launcher> launcher_;
    /// Serves captures until there has been a chance to tune.
    mutable Once<Launcher> untuned_;
  };

  const Launchers& launchers_for(cu::Stream stream) const;

  const Gpu& gpu_;
  Compiler compiler_;
  Launchers whole_gpu_;
  /// By their count of SMs.
  mutable OncePerKey<int, std::unique_ptr<Launchers>> green_contexts_;
};

}  // namespace epifuse
