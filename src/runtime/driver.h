// The part of the CUDA driver that epifuse uses. It is declared here and opened at run time, so that neither the build
// nor the CPU back end needs CUDA. tests/cpp/cuda_abi_test.cpp holds these declarations against cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "epifuse/error.h"

namespace epifuse::cu {

using Result = int;
using Device = int;
/// A CUdeviceptr, which is passed as a pointer is.
using Pointer = void*;
using Context = void*;
using Library = void*;
using Kernel = void*;
/// Launches take a Kernel here too, and then run it in the stream's context.
using Function = void*;
using GreenContext = void*;
using Stream = void*;
using Event = void*;
using Graph = void*;
using GraphExec = void*;

/// CUDA 12.0 brought tensor maps and libraries, and 12.1 parameters of more than 4 KiB.
constexpr int kOldestVersion = 12010;
/// CUDA 12.3 gave graphs the edges that a captured dependent launch needs.
constexpr int kFirstToCaptureDependentLaunch = 12030;
constexpr int kMostParameterBytes = 32764;

// clang-format off
/// X(our name, cuda.h's name, value)
#define EPIFUSE_DRIVER_CONSTANTS(X)                                                        \
  X(kSuccess, CUDA_SUCCESS, 0)                                                             \
  X(kInvalidValue, CUDA_ERROR_INVALID_VALUE, 1)                                            \
  X(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                                             \
  X(kNotInitialized, CUDA_ERROR_NOT_INITIALIZED, 3)                                        \
  X(kStubLibrary, CUDA_ERROR_STUB_LIBRARY, 34)                                             \
  X(kNoDevice, CUDA_ERROR_NO_DEVICE, 100)                                                  \
  X(kInvalidDevice, CUDA_ERROR_INVALID_DEVICE, 101)                                        \
  X(kInvalidImage, CUDA_ERROR_INVALID_IMAGE, 200)                                          \
  X(kInvalidContext, CUDA_ERROR_INVALID_CONTEXT, 201)                                      \
  X(kNoBinaryForGpu, CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                                    \
  X(kInvalidHandle, CUDA_ERROR_INVALID_HANDLE, 400)                                        \
  X(kIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                      \
  X(kLaunchFailed, CUDA_ERROR_LAUNCH_FAILED, 719)                                          \
  X(kDriverMismatch, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803)                               \
  X(kMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                    \
  X(kL2CacheSize, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                                   \
  X(kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                    \
  X(kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                    \
  X(kSharedBytesOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)          \
  X(kMaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)            \
  X(kClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4)                           \
  X(kDependentLaunch, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)            \
  X(kResourceSms, CU_DEV_RESOURCE_TYPE_SM, 1)                                              \
  X(kStreamNonBlocking, CU_STREAM_NON_BLOCKING, 1)                                         \
  X(kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE, 0)                                       \
  X(kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                    \
  X(kMapUInt8, CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                           \
  X(kMapUInt16, CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                         \
  X(kMapUInt32, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                         \
  X(kMapUInt64, CU_TENSOR_MAP_DATA_TYPE_UINT64, 4)                                         \
  X(kMapTf32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 11)                                        \
  X(kInterleaveNone, CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                     \
  X(kSwizzleNone, CU_TENSOR_MAP_SWIZZLE_NONE, 0)                                           \
  X(kSwizzle32, CU_TENSOR_MAP_SWIZZLE_32B, 1)                                              \
  X(kSwizzle64, CU_TENSOR_MAP_SWIZZLE_64B, 2)                                              \
  X(kSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B, 3)                                            \
  X(kPromote128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                    \
  X(kPromote256, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, 3)                                    \
  X(kFillZeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)
// clang-format on

#define EPIFUSE_DECLARE(name, theirs, value) constexpr int name = value;
EPIFUSE_DRIVER_CONSTANTS(EPIFUSE_DECLARE)
#undef EPIFUSE_DECLARE

struct alignas(128) TensorMap {
  std::array<std::uint64_t, 16> opaque;
};

struct LaunchAttribute {
  int id = 0;
  /// A cluster's x, y and z, or a flag in the first.
  alignas(8) std::array<unsigned, 16> value{};
};

struct LaunchConfig {
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned shared_bytes = 0;
  Stream stream = nullptr;
  LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

struct alignas(8) DeviceResource {
  std::array<std::byte, 96> before{};
  unsigned sm_count = 0;
  std::array<std::byte, 44> after{};
};

// clang-format off
/// X(member of Driver, symbol, parameters). Each returns a Result.
#define EPIFUSE_DRIVER_FUNCTIONS(X)                                                                                   \
  X(init, cuInit, (unsigned flags))                                                                                   \
  X(get_version, cuDriverGetVersion, (int* version))                                                                  \
  X(get_error_string, cuGetErrorString, (Result result, const char** text))                                           \
  X(device_count, cuDeviceGetCount, (int* count))                                                                     \
  X(device_get, cuDeviceGet, (Device* device, int index))                                                             \
  X(device_name, cuDeviceGetName, (char* name, int length, Device device))                                            \
  X(device_attribute, cuDeviceGetAttribute, (int* value, int attribute, Device device))                               \
  X(primary_context_retain, cuDevicePrimaryCtxRetain, (Context* context, Device device))                              \
  X(context_current, cuCtxGetCurrent, (Context* context))                                                             \
  X(context_device, cuCtxGetDevice, (Device* device))                                                                 \
  X(context_push, cuCtxPushCurrent_v2, (Context context))                                                             \
  X(context_pop, cuCtxPopCurrent_v2, (Context* context))                                                              \
  X(library_load, cuLibraryLoadData, (Library* library, const void* cubin, int* jit_options, void** jit_values,       \
                                      unsigned jit_count, int* options, void** values, unsigned count))               \
  X(library_kernel, cuLibraryGetKernel, (Kernel* kernel, Library library, const char* name))                          \
  X(kernel_set_attribute, cuKernelSetAttribute, (int attribute, int value, Kernel kernel, Device device))             \
  X(kernel_function, cuKernelGetFunction, (Function* function, Kernel kernel))                                        \
  X(max_active_clusters, cuOccupancyMaxActiveClusters, (int* count, Function function, const LaunchConfig* config))   \
  X(encode_tensor_map, cuTensorMapEncodeTiled,                                                                        \
    (TensorMap* map, int type, std::uint32_t rank, void* base, const std::uint64_t* sizes,                            \
     const std::uint64_t* byte_strides, const std::uint32_t* box, const std::uint32_t* element_strides,               \
     int interleave, int swizzle, int l2_promotion, int fill))                                                        \
  X(launch, cuLaunchKernelEx, (const LaunchConfig* config, Function function, void** parameters, void** extra))       \
  X(memory_info, cuMemGetInfo_v2, (std::size_t* free, std::size_t* total))                                            \
  X(allocate, cuMemAlloc_v2, (Pointer* memory, std::size_t bytes))                                                    \
  X(free, cuMemFree_v2, (Pointer memory))                                                                             \
  X(fill, cuMemsetD8Async, (Pointer to, unsigned char value, std::size_t bytes, Stream stream))                       \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, (Pointer to, const void* from, std::size_t bytes, Stream stream))           \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, (void* to, Pointer from, std::size_t bytes, Stream stream))                   \
  X(copy_on_device, cuMemcpyDtoDAsync_v2, (Pointer to, Pointer from, std::size_t bytes, Stream stream))               \
  X(stream_create, cuStreamCreate, (Stream* stream, unsigned flags))                                                  \
  X(stream_destroy, cuStreamDestroy_v2, (Stream stream))                                                              \
  X(stream_synchronize, cuStreamSynchronize, (Stream stream))                                                         \
  X(stream_is_capturing, cuStreamIsCapturing, (Stream stream, int* status))                                           \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int* mode))                                            \
  X(begin_capture, cuStreamBeginCapture_v2, (Stream stream, int mode))                                                \
  X(end_capture, cuStreamEndCapture, (Stream stream, Graph* graph))                                                   \
  X(graph_instantiate, cuGraphInstantiateWithFlags, (GraphExec* replayable, Graph graph, unsigned long long flags))   \
  X(graph_launch, cuGraphLaunch, (GraphExec replayable, Stream stream))                                               \
  X(graph_destroy, cuGraphDestroy, (Graph graph))                                                                     \
  X(graph_exec_destroy, cuGraphExecDestroy, (GraphExec replayable))                                                   \
  X(event_create, cuEventCreate, (Event* event, unsigned flags))                                                      \
  X(event_destroy, cuEventDestroy_v2, (Event event))                                                                  \
  X(event_record, cuEventRecord, (Event event, Stream stream))                                                        \
  X(event_synchronize, cuEventSynchronize, (Event event))                                                             \
  X(event_elapsed, cuEventElapsedTime, (float* milliseconds, Event start, Event end))

/// Those that are null before CUDA 12.4.
#define EPIFUSE_GREEN_CONTEXT_FUNCTIONS(X)                                                                            \
  X(stream_green_context, cuStreamGetGreenCtx, (Stream stream, GreenContext* context))                                \
  X(green_context_resource, cuGreenCtxGetDevResource, (GreenContext context, DeviceResource* resource, int type))
// clang-format on

struct Driver {
#define EPIFUSE_DECLARE(member, symbol, parameters) Result(*member) parameters = nullptr;  // NOLINT(*-parentheses)
  EPIFUSE_DRIVER_FUNCTIONS(EPIFUSE_DECLARE)
  EPIFUSE_GREEN_CONTEXT_FUNCTIONS(EPIFUSE_DECLARE)
#undef EPIFUSE_DECLARE

  /// 13000 for CUDA 13.0.
  int version = 0;
};

/// Opens libcuda.so.1, or the library that `EPIFUSE_DRIVER` names, and initialises it. Throws a DeviceError if it is
/// missing, too old, has no GPU, or was started before a fork. A failure is not remembered.
const Driver& driver();

/// The version of the driver, or 0 if there is none. It does not initialise it, so a fork afterwards is safe.
int installed_version();

/// "13.0" for 13000.
std::string version_name(int version);

class OutOfMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

[[noreturn]] void fail(Result result, std::string_view action);

/// Throws a DeviceError that says what to do. `action` completes "could not ...".
inline void check(Result result, std::string_view action) {
  if (result != kSuccess) fail(result, action);
}

}  // namespace epifuse::cu
