// A command's operands and outputs on the GPU. All of this lives within a DeviceScope.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "epifuse/program.h"
#include "runtime/device.h"

namespace epifuse::cli {

struct DeviceArguments {
  Arguments arguments;
  std::vector<Owned> memory;
};

DeviceArguments upload(const Arguments& host);

/// Gives every call the same memory, so that only the first allocates and the others can be captured.
class DeviceAllocator final : public Allocator {
 public:
  void* output(std::size_t index, const OutputType& type) override;
  void* workspace(std::size_t bytes) override;

 private:
  std::map<std::size_t, Owned> outputs_;
  /// By size. One that is outgrown stays, since queued work may still use it.
  std::map<std::size_t, Owned> workspaces_;
};

}  // namespace epifuse::cli
