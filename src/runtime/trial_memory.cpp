#include "runtime/trial_memory.h"

#include <algorithm>

#include "ir/convert.h"
#include "ir/types.h"

namespace epifuse {
namespace {

constexpr std::int64_t kAllocationAlignment = 256;
/// L2 does not evict strictly by age, so the sets must exceed it by this much.
constexpr std::int64_t kColdFactor = 3;
constexpr std::int64_t kStretches = 8;
constexpr std::int64_t kStretchElements = 4096;

/// The bytes from a tensor's lowest element to the end of its highest.
struct MemoryRange {
  std::byte* start = nullptr;
  std::int64_t bytes = 0;
};

MemoryRange range_of(const Tensor& tensor) {
  if (element_count(tensor.shape) == 0) return {static_cast<std::byte*>(tensor.data), 0};
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    (tensor.strides[dim] < 0 ? lowest : highest) += (tensor.shape[dim] - 1) * tensor.strides[dim];
  }
  const std::int64_t size = bytes_of(tensor.dtype);
  return {static_cast<std::byte*>(tensor.data) + lowest * size, (highest - lowest + 1) * size};
}

std::int64_t room_for(const std::vector<Tensor*>& tensors) {
  std::int64_t bytes = 0;
  for (const Tensor* tensor : tensors) {
    bytes += round_up(range_of(*tensor).bytes, kAllocationAlignment) + kAllocationAlignment;
  }
  return bytes;
}

std::vector<Tensor*> tensors_in(std::vector<Input>& inputs) {
  std::vector<Tensor*> all;
  for (Input& input : inputs) {
    if (auto* tensor = std::get_if<Tensor>(&input)) all.push_back(tensor);
  }
  return all;
}

}  // namespace

TrialMemory::TrialMemory(const Problem& problem, const Bindings& call, std::int64_t workspace_bytes, cu::Stream stream)
    : stream_(stream),
      sets_{std::vector<Input>(call.inputs.begin(), call.inputs.end())},
      outputs_(problem.outputs),
      numbers_(call.numbers),
      workspace_(allocate(workspace_bytes)) {
  std::vector<Tensor*> outputs;
  outputs.reserve(outputs_.size());
  for (Tensor& output : outputs_) outputs.push_back(&output);
  move_to_scratch(outputs, false);
}

void TrialMemory::add_cold_sets(std::int64_t l2_bytes, int most_sets) {
  const std::vector<Tensor*> originals = tensors_in(sets_[0]);
  std::int64_t read = 1;
  for (const Tensor* tensor : originals) {
    read += std::min(range_of(*tensor).bytes, element_count(tensor->shape) * bytes_of(tensor->dtype));
  }
  const std::int64_t affordable = 1 + static_cast<std::int64_t>(free_device_bytes()) / 2 / room_for(originals);
  const std::int64_t count = std::min({ceil_div(kColdFactor * l2_bytes, read), affordable, std::int64_t{most_sets}});
  while (set_count() < count) {
    std::vector<Input> copy = sets_[0];
    move_to_scratch(tensors_in(copy), true);
    sets_.push_back(std::move(copy));
  }
}

Bindings TrialMemory::bindings(int set) const { return {sets_[set], outputs_, numbers_, workspace_}; }

void TrialMemory::poison_outputs() const {
  for (const Tensor& output : outputs_) {
    const MemoryRange range = range_of(output);
    fill_on_device(range.start, 0xff, range.bytes, stream_);
  }
}

Samples TrialMemory::sample_outputs() const {
  Samples samples;
  for (const Tensor& output : outputs_) {
    const MemoryRange range = range_of(output);
    const std::int64_t size = bytes_of(output.dtype);
    const std::int64_t elements = range.bytes / size;
    const std::int64_t stretches = elements > kStretches * kStretchElements ? kStretches : 1;
    const std::int64_t length = stretches > 1 ? kStretchElements : elements;
    std::vector<std::byte> bytes(stretches * length * size);
    for (std::int64_t i = 0; i < stretches; ++i) {
      const std::int64_t first = (elements - length) * i / (kStretches - 1);
      copy_to_host(bytes.data() + i * length * size, range.start + first * size, length * size, stream_);
    }
    Sample sample{output.dtype, std::vector<double>(stretches * length)};
    convert({bytes.data(), output.dtype}, {sample.values.data(), DType::Float64}, stretches * length);
    samples.push_back(std::move(sample));
  }
  return samples;
}

std::byte* TrialMemory::allocate(std::int64_t bytes) {
  return static_cast<std::byte*>(allocations_.emplace_back(allocate_on_device(bytes)).get());
}

void TrialMemory::move_to_scratch(const std::vector<Tensor*>& tensors, bool copy) {
  std::byte* next = allocate(room_for(tensors));
  for (Tensor* tensor : tensors) {
    const MemoryRange range = range_of(*tensor);
    std::byte* const start = next + reinterpret_cast<std::uintptr_t>(range.start) % kAllocationAlignment;
    if (copy) copy_on_device(start, range.start, range.bytes, stream_);
    next += room_for({tensor});
    tensor->data = start + (static_cast<std::byte*>(tensor->data) - range.start);
  }
}

}  // namespace epifuse
