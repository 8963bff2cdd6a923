// The fake driver: the functions that runtime/driver.h names, for two like devices whose memory is the host's. Work is
// done as it is queued, unless its stream is capturing.
#include "runtime/driver.h"

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>

#include "machine.h"
#include "memory.h"
#include "tma.h"

namespace {

using namespace epifuse::cu;
using twin::fail;

using Work = std::vector<twin::Action>;

struct State {
  std::recursive_mutex lock;
  std::string last_fault;
  Result last_result = kSuccess;
  std::deque<twin::Module> modules;
  std::map<Stream, Work> captures;
  /// The streams of green contexts, with their SMs.
  std::map<Stream, unsigned> green_streams;
  std::uint64_t time = 0;
  int launches = 0;
  int last_blocks = 0;
  Device last_device = -1;
};

State& state() {
  static State instance;
  return instance;
}

std::vector<Context>& context_stack() {
  thread_local std::vector<Context> stack;
  return stack;
}

constexpr int kDevices = 2;

/// A context's handle is its device's number plus one.
Context context_of(Device device) { return std::bit_cast<Context>(std::intptr_t{device} + 1); }
Device current_device() { return static_cast<Device>(std::bit_cast<std::intptr_t>(context_stack().back()) - 1); }

/// Runs `body` under the lock. A Fault becomes `on_fault`, which cuGetErrorString then explains in full.
template <class Body>
Result call(Body body, Result on_fault = kInvalidValue) {
  const std::lock_guard guard(state().lock);
  try {
    body();
    return kSuccess;
  } catch (const twin::Fault& fault) {
    state().last_fault = fault.what();
    return state().last_result = on_fault;
  }
}

Result enqueue(Stream stream, const twin::Action& action) {
  if (context_stack().empty()) return kInvalidContext;
  return call(
      [&] {
        const auto capture = state().captures.find(stream);
        capture == state().captures.end() ? action() : capture->second.push_back(action);
      },
      kLaunchFailed);
}

Result copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : static_cast<int>(std::strtol(value, nullptr, 10));
}

int sms() { return setting("EPIFUSE_TWIN_SMS", 4); }
int driver_version() { return setting("EPIFUSE_TWIN_DRIVER_VERSION", 13000); }
int capability() { return setting("EPIFUSE_TWIN_CAPABILITY", 90); }
int shared_bytes() { return setting("EPIFUSE_TWIN_SHARED_BYTES", 227 << 10); }

int device_attribute(int attribute) {
  switch (attribute) {
    case kMultiprocessorCount:
      return sms();
    case kL2CacheSize:
      return 50 << 20;
    case kCapabilityMajor:
      return capability() / 10;
    case kCapabilityMinor:
      return capability() % 10;
    case kSharedBytesOptIn:
      return shared_bytes();
    default:
      fail("the twin has no device attribute %d", attribute);
  }
}

twin::Launch describe_launch(const LaunchConfig& config, Function function) {
  if (context_stack().empty()) fail("no context is current");
  const auto& kernel = *static_cast<twin::Kernel*>(function);
  const twin::KernelInfo& info = *kernel.info;
  twin::Launch launch{.kernel = &kernel,
                      .blocks = static_cast<int>(config.grid[0]),
                      .threads = static_cast<int>(config.block[0]),
                      .cluster = std::max(info.cluster[0], 1),
                      .shared_bytes = static_cast<int>(config.shared_bytes)};
  for (const LaunchAttribute& attribute : std::span(config.attributes, config.attribute_count)) {
    const int value = static_cast<int>(attribute.value[0]);
    if (attribute.id == kDependentLaunch) launch.dependent = value != 0;
    if (attribute.id != kClusterDimension) continue;
    if (info.cluster[0] != 0 && value != info.cluster[0])
      fail("clusters of %d, not the declared %d", value, info.cluster[0]);
    launch.cluster = value;
  }
  if (config.grid[1] * config.grid[2] * config.block[1] * config.block[2] != 1) fail("the twin's launches are 1-D");
  if (capability() < 90 && (launch.dependent || launch.cluster > 1)) fail("clusters and dependent launches need sm_90");
  if (launch.dependent && driver_version() < kFirstToCaptureDependentLaunch &&
      state().captures.contains(config.stream)) {
    fail("this driver's graphs have no edges for a dependent launch");
  }
  if (launch.cluster < 1 || launch.cluster > 8 || launch.blocks < 1 || launch.blocks % launch.cluster != 0) {
    fail("a grid of %d blocks in clusters of %d", launch.blocks, launch.cluster);
  }
  if (launch.threads < 1 || launch.threads > std::min(info.bounds[0], 1024)) {
    fail("blocks of %d threads, where the bound is %d", launch.threads, info.bounds[0]);
  }
  const auto raised = kernel.shared_limits.find(current_device());
  const int shared_limit = raised == kernel.shared_limits.end() ? 48 << 10 : raised->second;
  if (launch.shared_bytes > shared_limit) {
    fail("%d bytes of shared memory, where the kernel's limit is %d", launch.shared_bytes, shared_limit);
  }
  if (info.parameter_bytes > 32764) fail("%d bytes of parameters", info.parameter_bytes);
  return launch;
}

std::uint32_t element_bytes(int type) {
  const std::map<int, std::uint32_t> sizes{
      {kMapUInt8, 1}, {kMapUInt16, 2}, {kMapUInt32, 4}, {kMapUInt64, 8}, {kMapTf32, 4}};
  if (!sizes.contains(type)) fail("the twin has no tensor maps of type %d", type);
  return sizes.at(type);
}

template <class T, class Value>
Result give(T* out, Value value) {
  *out = value;
  return kSuccess;
}

template <class T>
Result destroy(void* object) {
  delete static_cast<T*>(object);
  return kSuccess;
}

}  // namespace

extern "C" {

// The compiler holds each definition against the product's declaration.
#define TWIN_DECLARE(member, symbol, parameters) Result symbol parameters;
EPIFUSE_DRIVER_FUNCTIONS(TWIN_DECLARE)
EPIFUSE_GREEN_CONTEXT_FUNCTIONS(TWIN_DECLARE)

// For tests

void twin_seed(unsigned seed) {
  call([&] { twin::chance.seed(seed); });
}
void twin_add_memory(const void* start, std::size_t bytes, bool writable) {
  call([&] { twin::add_device_memory(start, bytes, writable); });
}
void twin_remove_memory(const void* start) {
  call([&] { twin::remove_device_memory(start); });
}
int twin_launches() { return state().launches; }
int twin_last_blocks() { return state().last_blocks; }
void twin_make_green(Stream stream, unsigned sm_count) {
  call([&] { state().green_streams[stream] = sm_count; });
}
int twin_last_device() { return state().last_device; }

// Devices and contexts

Result cuInit(unsigned) { return kSuccess; }
Result cuDriverGetVersion(int* version) { return give(version, driver_version()); }

Result cuGetErrorString(Result result, const char** text) {
  return give(text, result == state().last_result ? state().last_fault.c_str() : "refused by the twin");
}

Result cuDeviceGetCount(int* count) { return give(count, kDevices); }
Result cuDeviceGet(Device* device, int index) {
  return index >= 0 && index < kDevices ? give(device, index) : kInvalidDevice;
}

Result cuDeviceGetName(char* name, int length, Device) {
  const char* posing_as = std::getenv("EPIFUSE_TWIN_NAME");
  std::snprintf(name, length, "%s", posing_as != nullptr ? posing_as : "Host twin");
  return kSuccess;
}

Result cuDeviceGetAttribute(int* value, int attribute, Device) {
  return call([&] { *value = device_attribute(attribute); });
}

Result cuDevicePrimaryCtxRetain(Context* context, Device device) { return give(context, context_of(device)); }
Result cuCtxGetCurrent(Context* context) {
  return give(context, context_stack().empty() ? nullptr : context_stack().back());
}
Result cuCtxGetDevice(Device* device) {
  return context_stack().empty() ? kInvalidContext : give(device, current_device());
}

Result cuCtxPushCurrent_v2(Context context) {
  context_stack().push_back(context);
  return kSuccess;
}

Result cuCtxPopCurrent_v2(Context* context) {
  if (context_stack().empty()) return kInvalidContext;
  if (context != nullptr) *context = context_stack().back();
  context_stack().pop_back();
  return kSuccess;
}

/// A green context's handle points to its count of SMs.
Result cuStreamGetGreenCtx(Stream stream, GreenContext* context) {
  return call([&] { *context = state().green_streams.contains(stream) ? &state().green_streams[stream] : nullptr; });
}

Result cuGreenCtxGetDevResource(GreenContext context, DeviceResource* resource, int type) {
  return type == kResourceSms ? give(&resource->sm_count, *static_cast<unsigned*>(context)) : kInvalidValue;
}

// Kernels

Result cuLibraryLoadData(Library* library, const void* cubin, int*, void**, unsigned, int*, void**, unsigned) {
  return call([&] { *library = &state().modules.emplace_back(static_cast<const char*>(cubin)); }, kInvalidImage);
}

Result cuLibraryGetKernel(Kernel* kernel, Library library, const char* name) {
  return call([&] { *kernel = &static_cast<twin::Module*>(library)->kernel(name); });
}

Result cuKernelSetAttribute(int attribute, int value, Kernel kernel, Device device) {
  return call([&] {
    if (attribute != kMaxDynamicSharedBytes) fail("the twin has no kernel attribute %d", attribute);
    if (value > shared_bytes()) fail("%d bytes of shared memory, where the device has %d", value, shared_bytes());
    static_cast<twin::Kernel*>(kernel)->shared_limits[device] = value;
  });
}

Result cuKernelGetFunction(Function* function, Kernel kernel) { return give(function, kernel); }

Result cuOccupancyMaxActiveClusters(int* count, Function function, const LaunchConfig* config) {
  return call([&] { *count = sms() / describe_launch(*config, function).cluster; });
}

Result cuTensorMapEncodeTiled(TensorMap* map, int type, std::uint32_t rank, void* base, const std::uint64_t* sizes,
                              const std::uint64_t* byte_strides, const std::uint32_t* box,
                              const std::uint32_t* element_strides, int interleave, int swizzle, int l2_promotion,
                              int fill) {
  return call([&] {
    if (reinterpret_cast<std::uintptr_t>(map) % 64 != 0) fail("a CUtensorMap must be aligned to 64 bytes");
    if (rank != 3 || element_strides[0] * element_strides[1] * element_strides[2] != 1 ||
        interleave != kInterleaveNone || fill != kFillZeros || swizzle < kSwizzleNone || swizzle > kSwizzle128 ||
        l2_promotion > kPromote256) {
      fail("the twin's tensor maps are dense, of rank 3, and filled with zeros");
    }
    const twin::TensorMap encoded{.base = static_cast<char*>(base),
                                  .sizes = {sizes[0], sizes[1], sizes[2]},
                                  .byte_strides = {byte_strides[0], byte_strides[1]},
                                  .box = {box[0], box[1], box[2]},
                                  .element_bytes = element_bytes(type),
                                  .swizzle_bytes = 16U << swizzle,
                                  .tf32 = type == kMapTf32};
    twin::validate(encoded);
    std::memcpy(map->opaque.data(), &encoded, sizeof encoded);
  });
}

Result cuLaunchKernelEx(const LaunchConfig* config, Function function, void** parameters, void**) {
  twin::Launch launch;
  if (const Result result = call([&] { launch = describe_launch(*config, function); })) return result;
  const auto* bytes = static_cast<const char*>(parameters[0]);
  launch.parameters.assign(bytes, bytes + launch.kernel->info->parameter_bytes);
  return enqueue(config->stream, [launch, device = current_device()] {
    ++state().launches;
    state().last_blocks = launch.blocks;
    state().last_device = device;
    state().time += twin::run(launch);
  });
}

// Memory

Result cuMemGetInfo_v2(std::size_t* free, std::size_t* total) { return give(free, *total = std::size_t{1} << 30); }

Result cuMemAlloc_v2(Pointer* memory, std::size_t bytes) {
  if (context_stack().empty()) return kInvalidContext;
  if (bytes == 0) return kInvalidValue;
  if (posix_memalign(memory, 256, bytes) != 0) return kOutOfMemory;
  std::memset(*memory, 0xFF, bytes);
  twin_add_memory(*memory, bytes, true);
  return kSuccess;
}

Result cuMemFree_v2(Pointer memory) {
  twin_remove_memory(memory);
  std::free(memory);
  return kSuccess;
}

Result cuMemsetD8Async(Pointer to, unsigned char value, std::size_t bytes, Stream stream) {
  return enqueue(stream, [=] { std::memset(to, value, bytes); });
}

Result cuMemcpyHtoDAsync_v2(Pointer to, const void* from, std::size_t bytes, Stream stream) {
  return copy(to, from, bytes, stream);
}
Result cuMemcpyDtoHAsync_v2(void* to, Pointer from, std::size_t bytes, Stream stream) {
  return copy(to, from, bytes, stream);
}
Result cuMemcpyDtoDAsync_v2(Pointer to, Pointer from, std::size_t bytes, Stream stream) {
  return copy(to, from, bytes, stream);
}

// Streams, graphs and events

Result cuStreamCreate(Stream* stream, unsigned) { return give(stream, new char); }
Result cuStreamDestroy_v2(Stream stream) { return destroy<char>(stream); }

Result cuStreamSynchronize(Stream stream) {
  return call([&] {
    if (state().captures.contains(stream)) fail("a stream cannot be synchronised while it captures");
  });
}

Result cuStreamIsCapturing(Stream stream, int* status) {
  return call([&] { *status = static_cast<int>(state().captures.count(stream)); });
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  std::swap(current, *mode);
  return kSuccess;
}

Result cuStreamBeginCapture_v2(Stream stream, int) {
  return call([&] {
    if (stream == nullptr || !state().captures.try_emplace(stream).second) fail("this stream cannot begin a capture");
  });
}

Result cuStreamEndCapture(Stream stream, Graph* graph) {
  return call([&] {
    auto capture = state().captures.extract(stream);
    if (capture.empty()) fail("the stream is not capturing");
    *graph = new Work(std::move(capture.mapped()));
  });
}

Result cuGraphInstantiateWithFlags(GraphExec* replayable, Graph graph, unsigned long long) {
  return give(replayable, new Work(*static_cast<Work*>(graph)));
}

Result cuGraphLaunch(GraphExec replayable, Stream stream) {
  return enqueue(stream, [work = *static_cast<Work*>(replayable)] {
    for (const twin::Action& action : work) action();
  });
}

Result cuGraphDestroy(Graph graph) { return destroy<Work>(graph); }
Result cuGraphExecDestroy(GraphExec replayable) { return destroy<Work>(replayable); }

Result cuEventCreate(Event* event, unsigned) { return give(event, new std::uint64_t{}); }
Result cuEventDestroy_v2(Event event) { return destroy<std::uint64_t>(event); }
Result cuEventSynchronize(Event) { return kSuccess; }

Result cuEventRecord(Event event, Stream stream) {
  return enqueue(stream, [=] { *static_cast<std::uint64_t*>(event) = state().time; });
}

/// A warp's turn counts as a microsecond, or as more where a test wants the tuner's budget spent sooner.
Result cuEventElapsedTime(float* milliseconds, Event start, Event end) {
  const std::uint64_t turns = *static_cast<std::uint64_t*>(end) - *static_cast<std::uint64_t*>(start);
  return give(milliseconds, static_cast<float>(turns * setting("EPIFUSE_TWIN_TURN_MICROSECONDS", 1)) / 1000);
}
}
