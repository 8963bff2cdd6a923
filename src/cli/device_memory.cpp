#include "cli/device_memory.h"

#include "cli/call.h"

namespace epifuse::cli {

DeviceArguments upload(const Arguments& host) {
  DeviceArguments device{host};
  for (Tensor* tensor : tensors_of(device.arguments)) {
    const std::size_t bytes = bytes_in(*tensor);
    void* const copy = device.memory.emplace_back(allocate_on_device(bytes)).get();
    if (bytes > 0) copy_to_device(copy, tensor->data, bytes);
    tensor->data = copy;
    tensor->device.kind = Device::Kind::Cuda;
  }
  return device;
}

void* DeviceAllocator::output(std::size_t index, const OutputType& type) {
  if (!outputs_.contains(index)) {
    outputs_.emplace(index, allocate_on_device(bytes_in({.dtype = type.dtype, .shape = type.shape})));
  }
  return outputs_.at(index).get();
}

void* DeviceAllocator::workspace(std::size_t bytes) {
  auto found = workspaces_.lower_bound(bytes);
  if (found == workspaces_.end()) found = workspaces_.emplace(bytes, allocate_on_device(bytes)).first;
  return found->second.get();
}

}  // namespace epifuse::cli
