// Kernels as host code. The twin's "cubin" is a shared library and the source that it came from.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "calls.h"

namespace twin {

struct Compiled {
  /// Empty if the source did not compile.
  std::string image;
  std::string log;
};

/// `options` are NVRTC's.
Compiled compile(const std::string& source, const std::vector<std::string>& options);

class Module;

struct Kernel {
  const Module* module = nullptr;
  const KernelInfo* info = nullptr;
  std::string name;
  std::map<int, int> shared_limits;  ///< By device, where one has been set.
};

class Module {
 public:
  explicit Module(const char* image);

  Kernel& kernel(const std::string& name);

  /// Whether the address is in the module's code or constants.
  [[nodiscard]] bool holds(std::uintptr_t address) const { return address - start_ < end_ - start_; }

  /// The lines of the source that made these calls, each after a line break.
  [[nodiscard]] std::string quote(const std::vector<const void*>& return_addresses) const;

 private:
  std::string library_;
  std::string source_;
  void* handle_ = nullptr;
  std::uintptr_t start_ = 0;
  std::uintptr_t end_ = 0;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace twin
