// A program at one set of layouts, as a CUTLASS kernel in a library of its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "emit/cutlass/kernel.h"
#include "runtime/device.h"
#include "runtime/runner.h"

namespace epifuse {

class CutlassRunner final : public Runner {
 public:
  /// Builds and loads the library, unless this process has. Throws a DeviceError unless the GPU is a Hopper.
  CutlassRunner(evt::Kernel kernel, const Gpu& gpu, int max_sms);

  void run(Bindings call, Allocator& allocator, cu::Stream stream) const override;

 private:
  struct Entries {
    int (*workspace_bytes)(const void* arguments, std::size_t* bytes) = nullptr;
    int (*launch)(const void* arguments, void* workspace, std::size_t bytes, void* stream) = nullptr;
    const char* (*error)(int status) = nullptr;
  };

  static const Entries& load(const evt::Kernel& kernel, const Gpu& gpu);
  [[nodiscard]] std::vector<std::int64_t> pack(const Bindings& call, cu::Stream stream) const;
  void check(int status) const;

  evt::Kernel kernel_;
  const Gpu& gpu_;
  int max_sms_;
  const Entries& entries_;
};

}  // namespace epifuse
