// GPUs, their contexts, and owners of their memory and streams. Owners are made and used within a DeviceScope.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "plan/gpu.h"
#include "runtime/driver.h"

namespace epifuse {

struct Gpu {
  cu::Device handle = 0;
  GpuFacts facts;
};

/// How many GPUs the driver offers. Throws a DeviceError if it cannot start.
int gpu_count();

/// Throws a DeviceError if there is no such GPU, or if it is older than sm_80.
const Gpu& gpu_at(int index);

/// The facts of GPU `index`, or nothing if it cannot be used.
std::optional<GpuFacts> gpu_if_present(int index = 0);

/// Makes a context of the GPU current: the caller's if it is of that GPU, else the primary one, until the scope ends.
class DeviceScope {
 public:
  explicit DeviceScope(const Gpu& gpu);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  const cu::Driver& driver_;
  bool pushed_ = false;
};

/// Lets this thread load kernels, allocate and wait, which would otherwise spoil any capture that is under way.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  ~RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  const cu::Driver& driver_;
  int mode_ = cu::kCaptureRelaxed;
};

/// A handle together with the driver's function that destroys it.
using Owned = std::unique_ptr<void, cu::Result (*)(void*)>;

/// Aligned to 256 bytes, and null for none. Throws cu::OutOfMemory.
Owned allocate_on_device(std::size_t bytes);
std::size_t free_device_bytes();

/// One that does not wait for the default stream.
Owned create_stream();
void synchronize(cu::Stream stream);
bool is_capturing(cu::Stream stream);
/// The SMs of the green context that the stream belongs to, if it belongs to one.
std::optional<int> green_context_sms(cu::Stream stream);

// These return once the copy, and all that came before it on `stream`, is done.
void copy_to_device(void* to, const void* from, std::size_t bytes, cu::Stream stream = nullptr);
void copy_to_host(void* to, const void* from, std::size_t bytes, cu::Stream stream = nullptr);

// These only queue the work.
void copy_on_device(void* to, const void* from, std::size_t bytes, cu::Stream stream = nullptr);
void fill_on_device(void* to, unsigned char value, std::size_t bytes, cu::Stream stream = nullptr);

}  // namespace epifuse
