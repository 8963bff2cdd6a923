#include "runtime/device.h"

#include <fmt/core.h>

#include <array>

#include "runtime/once.h"

namespace epifuse {
namespace {

constexpr int kOldestCapability = 80;

Gpu query(int index) {
  const cu::Driver& driver = cu::driver();
  Gpu gpu;
  cu::check(driver.device_get(&gpu.handle, index), fmt::format("open GPU {}", index));
  const auto attribute = [&](int which) {
    int value = 0;
    cu::check(driver.device_attribute(&value, which, gpu.handle), "query the GPU");
    return value;
  };
  std::array<char, 256> name{};
  cu::check(driver.device_name(name.data(), name.size() - 1, gpu.handle), "query the GPU");
  gpu.facts = {.name = name.data(),
               .capability = attribute(cu::kCapabilityMajor) * 10 + attribute(cu::kCapabilityMinor),
               .sms = attribute(cu::kMultiprocessorCount),
               .shared_bytes = attribute(cu::kSharedBytesOptIn),
               .l2_bytes = attribute(cu::kL2CacheSize)};
  if (gpu.facts.capability < kOldestCapability) {
    throw DeviceError(fmt::format("GPU {} ({}) is sm_{}, and epifuse needs sm_{} or later. Use host tensors instead.",
                                  index, gpu.facts.name, gpu.facts.capability, kOldestCapability));
  }
  return gpu;
}

/// Retained for the life of the process, as the CUDA runtime does, since work that was queued in it must outlive us.
cu::Context primary_context(cu::Device device) {
  return process_wide<OncePerKey<cu::Device, cu::Context>>().get(device, [&] {
    const RelaxedCaptureScope relaxed;
    cu::Context context = nullptr;
    cu::check(cu::driver().primary_context_retain(&context, device), "create a CUDA context");
    return context;
  });
}

}  // namespace

int gpu_count() {
  int count = 0;
  cu::check(cu::driver().device_count(&count), "count the GPUs");
  return count;
}

const Gpu& gpu_at(int index) {
  return process_wide<OncePerKey<int, Gpu>>().get(index, [&] { return query(index); });
}

std::optional<GpuFacts> gpu_if_present(int index) {
  try {
    return gpu_at(index).facts;
  } catch (const DeviceError&) {
    return std::nullopt;
  }
}

DeviceScope::DeviceScope(const Gpu& gpu) : driver_(cu::driver()) {
  cu::Device current = 0;
  if (driver_.context_device(&current) == cu::kSuccess && current == gpu.handle) return;
  cu::check(driver_.context_push(primary_context(gpu.handle)), "enter the GPU's context");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  cu::Context popped = nullptr;
  if (pushed_) driver_.context_pop(&popped);
}

RelaxedCaptureScope::RelaxedCaptureScope() : driver_(cu::driver()) {
  cu::check(driver_.exchange_capture_mode(&mode_), "change the thread's capture mode");
}

RelaxedCaptureScope::~RelaxedCaptureScope() { driver_.exchange_capture_mode(&mode_); }

Owned allocate_on_device(std::size_t bytes) {
  const cu::Driver& driver = cu::driver();
  cu::Pointer memory = nullptr;
  if (bytes > 0) cu::check(driver.allocate(&memory, bytes), fmt::format("allocate {} bytes on the GPU", bytes));
  return {memory, driver.free};
}

std::size_t free_device_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  cu::check(cu::driver().memory_info(&free, &total), "query the GPU's memory");
  return free;
}

Owned create_stream() {
  cu::Stream stream = nullptr;
  cu::check(cu::driver().stream_create(&stream, cu::kStreamNonBlocking), "create a stream");
  return {stream, cu::driver().stream_destroy};
}

void synchronize(cu::Stream stream) { cu::check(cu::driver().stream_synchronize(stream), "wait for the GPU"); }

bool is_capturing(cu::Stream stream) {
  int status = cu::kNotCapturing;
  cu::check(cu::driver().stream_is_capturing(stream, &status), "query the stream");
  return status != cu::kNotCapturing;
}

std::optional<int> green_context_sms(cu::Stream stream) {
  const cu::Driver& driver = cu::driver();
  cu::GreenContext context = nullptr;
  // A stream that cannot be asked is left for the launch to report.
  if (driver.stream_green_context == nullptr || driver.stream_green_context(stream, &context) != cu::kSuccess ||
      context == nullptr) {
    return std::nullopt;
  }
  cu::DeviceResource resource;
  cu::check(driver.green_context_resource(context, &resource, cu::kResourceSms), "query the green context");
  return static_cast<int>(resource.sm_count);
}

void copy_to_device(void* to, const void* from, std::size_t bytes, cu::Stream stream) {
  if (bytes > 0) cu::check(cu::driver().copy_to_device(to, from, bytes, stream), "copy to the GPU");
  synchronize(stream);
}

void copy_to_host(void* to, const void* from, std::size_t bytes, cu::Stream stream) {
  if (bytes > 0) cu::check(cu::driver().copy_to_host(to, const_cast<void*>(from), bytes, stream), "copy from the GPU");
  synchronize(stream);
}

void copy_on_device(void* to, const void* from, std::size_t bytes, cu::Stream stream) {
  if (bytes > 0) cu::check(cu::driver().copy_on_device(to, const_cast<void*>(from), bytes, stream), "copy on the GPU");
}

void fill_on_device(void* to, unsigned char value, std::size_t bytes, cu::Stream stream) {
  if (bytes > 0) cu::check(cu::driver().fill(to, value, bytes, stream), "fill the GPU's memory");
}

}  // namespace epifuse
