#include "runtime/driver.h"

#include <fmt/core.h>
#include <pthread.h>

#include <atomic>

#include "runtime/environment.h"
#include "runtime/once.h"
#include "runtime/shared_library.h"

namespace epifuse::cu {
namespace {

constexpr std::string_view kAfterFork =
    "CUDA cannot be used in a process that was forked after its parent had started CUDA. Start workers with the "
    "'spawn' or 'forkserver' method, or fork before the first use of the GPU";

std::atomic<bool> forked_after_start = false;

SharedLibrary open_library() {
  const std::string name = environment("EPIFUSE_DRIVER");
  return SharedLibrary(name.empty() ? "libcuda.so.1" : name);
}

int version_of(const SharedLibrary& library) {
  decltype(Driver::get_version) get_version = nullptr;
  int version = 0;
  return library.find("cuDriverGetVersion", get_version) && get_version(&version) == kSuccess ? version : 0;
}

std::string_view remedy_for(Result result) {
  switch (result) {
    case kOutOfMemory:
      return "Free some of the GPU's memory (in PyTorch, torch.cuda.empty_cache()) or use smaller operands, and call "
             "again";
    case kNotInitialized:
      return kAfterFork;
    case kNoDevice:
    case kInvalidDevice:
      return "Check that nvidia-smi lists the GPU and that CUDA_VISIBLE_DEVICES does not hide it";
    case kDriverMismatch:
      return "The driver's library and its kernel module differ in version: reboot, or reinstall the driver";
    case kInvalidImage:
    case kNoBinaryForGpu:
      return "The driver may be older than NVRTC: update the driver, or set EPIFUSE_NVRTC to an NVRTC of the driver's "
             "major version";
    case kInvalidHandle:
    case kInvalidContext:
      return "Check that the stream is alive and belongs to the tensors' GPU";
    case kIllegalAddress:
    case kLaunchFailed:
      return "A kernel has failed, perhaps an earlier one, and the process must restart to use the GPU again. "
             "CUDA_LAUNCH_BLOCKING=1 shows which";
    default:
      return {};
  }
}

[[noreturn]] void fail_with(const Driver& api, Result result, std::string_view action) {
  const char* text = nullptr;
  if (api.get_error_string(result, &text) != kSuccess || text == nullptr) text = "unknown error";
  std::string message = fmt::format("could not {}: {} (CUDA error {})", action, text, result);
  if (const std::string_view remedy = remedy_for(result); !remedy.empty()) message += fmt::format(". {}.", remedy);
  if (result == kOutOfMemory) throw OutOfMemory(message);
  throw DeviceError(message);
}

Driver start() {
  constexpr std::string_view kInstall = "Install NVIDIA's driver, 530 or later; host tensors run without one.";
  const SharedLibrary library = open_library();
  if (!library.is_open()) {
    throw DeviceError(fmt::format("the CUDA driver was not found ({}). {}", library.error(), kInstall));
  }

  Driver api;
  api.version = version_of(library);
  if (api.version == 0) {
    throw DeviceError(fmt::format("{} is a stub, not a CUDA driver. {}", library.path().string(), kInstall));
  }
  if (api.version < kOldestVersion) {
    throw DeviceError(fmt::format("the CUDA driver is too old: it supports CUDA {}, and epifuse needs {}. {}",
                                  version_name(api.version), version_name(kOldestVersion), kInstall));
  }
  const auto require = [&](const char* symbol, auto& function) {
    if (library.find(symbol, function)) return;
    throw DeviceError(fmt::format("the CUDA driver {} lacks {}. {}", library.path().string(), symbol, kInstall));
  };
#define EPIFUSE_FIND(member, symbol, parameters) require(#symbol, api.member);
  EPIFUSE_DRIVER_FUNCTIONS(EPIFUSE_FIND)
#undef EPIFUSE_FIND
#define EPIFUSE_FIND(member, symbol, parameters) library.find(#symbol, api.member);
  EPIFUSE_GREEN_CONTEXT_FUNCTIONS(EPIFUSE_FIND)
#undef EPIFUSE_FIND

  if (const Result result = api.init(0); result != kSuccess) fail_with(api, result, "start CUDA");
  pthread_atfork(nullptr, nullptr, [] { forked_after_start = true; });
  return api;
}

}  // namespace

const Driver& driver() {
  if (forked_after_start.load(std::memory_order_relaxed)) throw DeviceError(fmt::format("{}.", kAfterFork));
  return process_wide<Once<Driver>>().get(start);
}

int installed_version() { return version_of(open_library()); }

std::string version_name(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

void fail(Result result, std::string_view action) { fail_with(driver(), result, action); }

}  // namespace epifuse::cu
