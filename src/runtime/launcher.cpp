#include "runtime/launcher.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <mutex>
#include <tuple>

#include "ir/convert.h"
#include "runtime/kernel_cache.h"
#include "runtime/once.h"
#include "runtime/tensor_map.h"

namespace epifuse {
namespace {

constexpr int kFirstWithDependentLaunch = 90;

struct LoadedKernel {
  cu::Kernel kernel = nullptr;
  /// A persistent grid of clusters must fit on the GPU all at once.
  int most_blocks = std::numeric_limits<int>::max();
};

cu::LaunchConfig config_for(const KernelLaunch& launch, int blocks) {
  return {.grid = {static_cast<unsigned>(blocks), 1, 1},
          .block = {static_cast<unsigned>(launch.threads), 1, 1},
          .shared_bytes = static_cast<unsigned>(launch.shared_bytes)};
}

int resident_clusters(const KernelLaunch& launch, cu::Function function) {
  cu::LaunchAttribute cluster{.id = cu::kClusterDimension, .value = {static_cast<unsigned>(launch.cluster), 1, 1}};
  cu::LaunchConfig config = config_for(launch, launch.blocks);
  config.attributes = &cluster;
  config.attribute_count = 1;
  int clusters = 0;
  cu::check(cu::driver().max_active_clusters(&clusters, function, &config), "count the clusters that fit on the GPU");
  if (clusters == 0) {
    throw DeviceError(
        fmt::format("no cluster of {} blocks fits on this GPU. Use backend=\"portable\".", launch.cluster));
  }
  return clusters;
}

/// Kernels stay loaded for the life of the process, since a CUDA graph may hold them after their Program has gone.
LoadedKernel load(const KernelLaunch& launch, const CompiledCode& cubin, const Gpu& gpu) {
  const cu::Driver& driver = cu::driver();
  const RelaxedCaptureScope relaxed;
  const std::string action = fmt::format("load the kernel {}", launch.name);
  cu::Library library = nullptr;
  cu::check(driver.library_load(&library, cubin.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0), action);
  LoadedKernel loaded;
  cu::check(driver.library_kernel(&loaded.kernel, library, launch.name.c_str()), action);
  cu::check(driver.kernel_set_attribute(cu::kMaxDynamicSharedBytes, launch.shared_bytes, loaded.kernel, gpu.handle),
            fmt::format("give {} its {} bytes of shared memory", launch.name, launch.shared_bytes));
  // Asking for the function loads the code now, while a capture cannot be harmed, and not at the first launch.
  cu::Function function = nullptr;
  cu::check(driver.kernel_function(&function, loaded.kernel), action);
  if (launch.cluster > 1) loaded.most_blocks = resident_clusters(launch, function) * launch.cluster;
  return loaded;
}

const LoadedKernel& loaded_kernel(const KernelLaunch& launch, const Gpu& gpu) {
  using Key = std::tuple<const CompiledCode*, std::string, cu::Device, int, int>;
  const CompiledCode& cubin = compile_kernel(launch, gpu.facts.arch());
  const Key key{&cubin, launch.name, gpu.handle, launch.threads, launch.shared_bytes};
  return process_wide<OncePerKey<Key, LoadedKernel>>().get(key, [&] { return load(launch, cubin, gpu); });
}

void* base_of(const Buffer& buffer, const Bindings& bindings) {
  switch (buffer.kind) {
    case Buffer::Kind::Input:
      return std::get<Tensor>(bindings.inputs[buffer.index]).data;
    case Buffer::Kind::Output:
      return bindings.outputs[buffer.index].data;
    case Buffer::Kind::Workspace:
      break;
  }
  return bindings.workspace;
}

/// In integers, since the base of an empty tensor may be null.
void* resolve(const Address& address, const Bindings& bindings) {
  const auto base = reinterpret_cast<std::uintptr_t>(base_of(address.buffer, bindings));
  return reinterpret_cast<void*>(base + address.byte_offset);  // NOLINT(performance-no-int-to-ptr)
}

/// The struct that a kernel takes, as the last call left it.
class ParameterBlock {
 public:
  explicit ParameterBlock(const KernelLaunch& launch) : bytes_(launch.parameter_bytes) {
    if (launch.parameter_bytes > cu::kMostParameterBytes) {
      throw DeviceError(fmt::format("the kernel's parameters take {} bytes, and CUDA allows {}. Split the program.",
                                    launch.parameter_bytes, cu::kMostParameterBytes));
    }
    for (const KernelParameter& parameter : launch.parameters) {
      std::visit([&](const auto& value) { add(parameter.offset, value); }, parameter.value);
    }
  }

  /// Each caller launches from a copy of its own, so that none holds the lock while the driver makes it wait.
  void bind(const Bindings& bindings, std::byte* copy) {
    const std::lock_guard lock(mutex_);
    for (const auto& [offset, address] : addresses_) put(offset, resolve(address, bindings));
    for (const auto& [offset, spec] : numbers_) store_number(&bytes_[offset], spec.dtype, bindings.numbers[spec.index]);
    for (Map& map : maps_) {
      void* const base = resolve(map.spec.base, bindings);
      if (map.encoded_for == base) continue;
      put(map.offset, encode_tensor_map(map.spec, base));
      map.encoded_for = base;
    }
    std::copy(bytes_.begin(), bytes_.end(), copy);
  }

 private:
  struct Map {
    int offset;
    TensorMapSpec spec;
    std::optional<void*> encoded_for;
  };

  void add(int offset, std::integral auto value) { put(offset, value); }
  void add(int offset, const Address& address) { addresses_.emplace_back(offset, address); }
  void add(int offset, const NumberSpec& spec) { numbers_.emplace_back(offset, spec); }
  void add(int offset, const TensorMapSpec& spec) { maps_.push_back({offset, spec}); }

  template <class T>
  void put(int offset, const T& value) {
    std::memcpy(&bytes_[offset], static_cast<const void*>(&value), sizeof(T));
  }

  std::mutex mutex_;
  std::vector<std::byte> bytes_;
  std::vector<std::pair<int, Address>> addresses_;
  std::vector<std::pair<int, NumberSpec>> numbers_;
  std::vector<Map> maps_;
};

}  // namespace

class Launcher::Step {
 public:
  Step(const KernelLaunch& launch, const Gpu& gpu)
      : parameters_(launch),
        loaded_(loaded_kernel(launch, gpu)),
        config_(config_for(launch, std::min(launch.blocks, loaded_.most_blocks))),
        action_(fmt::format("launch {}", launch.name)) {
    if (gpu.facts.capability >= kFirstWithDependentLaunch) {
      config_.attributes = &dependent_;
      config_.attribute_count = 1;
    }
  }

  void launch(const Bindings& bindings, cu::Stream stream) {
    alignas(cu::TensorMap) std::array<std::byte, cu::kMostParameterBytes> block;
    parameters_.bind(bindings, block.data());
    cu::LaunchConfig config = config_;
    config.stream = stream;
    if (cu::driver().version < cu::kFirstToCaptureDependentLaunch && is_capturing(stream)) config.attribute_count = 0;
    std::array<void*, 1> parameters{block.data()};
    cu::check(cu::driver().launch(&config, loaded_.kernel, parameters.data(), nullptr), action_);
  }

 private:
  ParameterBlock parameters_;
  LoadedKernel loaded_;
  cu::LaunchAttribute dependent_{.id = cu::kDependentLaunch, .value = {1}};
  cu::LaunchConfig config_;
  std::string action_;
};

Launcher::Launcher(const Executable& executable, const Gpu& gpu)
    : label_(executable.label), workspace_bytes_(executable.workspace_bytes) {
  if (!executable.launches.empty()) nvrtc::check_loadable(cu::driver().version);
  if (executable.launches.size() > 1) precompile({&executable, 1}, gpu.facts.arch());
  for (const KernelLaunch& launch : executable.launches) {
    if (launch.blocks > 0) steps_.push_back(std::make_unique<Step>(launch, gpu));
  }
}

Launcher::~Launcher() = default;
Launcher::Launcher(Launcher&&) noexcept = default;
Launcher& Launcher::operator=(Launcher&&) noexcept = default;

void Launcher::launch(const Bindings& bindings, cu::Stream stream) const {
  for (const std::unique_ptr<Step>& step : steps_) step->launch(bindings, stream);
}

}  // namespace epifuse
