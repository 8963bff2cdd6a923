// An Executable that is loaded on one GPU, with its parameters laid out.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "emit/executable.h"
#include "runtime/device.h"
#include "runtime/runner.h"

namespace epifuse {

/// It is made and used within a DeviceScope of its GPU, by any number of threads at once, during a capture or not.
class Launcher {
 public:
  /// Compiles and loads those of the kernels that this process has not met yet.
  Launcher(const Executable& executable, const Gpu& gpu);
  ~Launcher();
  Launcher(Launcher&&) noexcept;
  Launcher& operator=(Launcher&&) noexcept;

  [[nodiscard]] const std::string& label() const { return label_; }
  [[nodiscard]] std::int64_t workspace_bytes() const { return workspace_bytes_; }

  void launch(const Bindings& bindings, cu::Stream stream) const;

 private:
  class Step;

  std::string label_;
  std::int64_t workspace_bytes_;
  std::vector<std::unique_ptr<Step>> steps_;
};

}  // namespace epifuse
