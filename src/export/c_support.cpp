#include "export/c_support.h"

namespace epifuse::aot {

std::string_view c_support() {
  return R"c(
/* The driver's part, declared here so that no CUDA header is needed. */
typedef struct { int id; unsigned value[16] __attribute__((aligned(8))); } efx_attribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  efx_attribute* attributes;
  unsigned attribute_count;
} efx_config;
enum {
  EFX_CAPABILITY_MAJOR = 75, EFX_CAPABILITY_MINOR = 76, EFX_SHARED_BYTES_OPT_IN = 97, EFX_SHARED_BYTES = 8,
  EFX_CLUSTER_DIMENSION = 4, EFX_DEPENDENT_LAUNCH = 6, EFX_CAPTURE_RELAXED = 2
};
#ifdef __cplusplus
extern "C" {
#endif
int cuDriverGetVersion(int*);
int cuStreamIsCapturing(void*, int*);
int cuCtxGetDevice(int*);
int cuDeviceGetAttribute(int*, int, int);
int cuThreadExchangeStreamCaptureMode(int*);
int cuLibraryLoadData(void**, const void*, int*, void**, unsigned, int*, void**, unsigned);
int cuLibraryGetKernel(void**, void*, const char*);
int cuKernelGetFunction(void**, void*);
int cuKernelSetAttribute(int, int, void*, int);
int cuOccupancyMaxActiveClusters(int*, void*, const efx_config*);
int cuTensorMapEncodeTiled(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                           const uint32_t*, int, int, int, int);
int cuLaunchKernelEx(const efx_config*, void*, void**, void**);
#ifdef __cplusplus
}
#endif

#define EFX_DEVICES 64
#define EFX_HELPER static __attribute__((unused))
#define EFX_ALIGNED __attribute__((aligned(128)))
#define EFX_TRY(action) do { const int status = (action); if (status != 0) return status; } while (0)
#define EFX_PUT(at, type, value) do { type held = (type)(value); memcpy(p + (at), &held, sizeof held); } while (0)
#define EFX_AT(runs) efx_look_up(runs, sizeof runs / sizeof runs[0], call->row)

typedef struct {
  int64_t row; /* the position of M in the range */
  int device;
  void* stream;
  const void* pointers[EFX_SLOTS]; /* A, B, the inputs, the outputs, the workspace */
  int64_t integers[EFX_SLOTS];
  double floats[EFX_SLOTS];
} efx_call;

/* An integer that depends on M is stored as the stretches of rows over which it is linear. */
typedef struct { int64_t first, value, slope; } efx_run;

EFX_HELPER int64_t efx_look_up(const efx_run* runs, size_t count, int64_t row) {
  while (count > 1) {
    const size_t half = count / 2;
    if (runs[half].first <= row) runs += half;
    count -= half;
  }
  return runs->value + (row - runs->first) * runs->slope;
}

EFX_HELPER double efx_double(int64_t bits) {
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

EFX_HELPER void* efx_address(const efx_call* call, int slot, int64_t offset) {
  return (void*)((uintptr_t)call->pointers[slot] + (uintptr_t)offset);
}

typedef struct {
  int64_t bytes;
  uint64_t may_be; /* for an output, a bit for each slot that it may replace in place */
} efx_buffer;

/* The slots from `first_written` on are written. */
EFX_HELPER int efx_check(const efx_call* call, const efx_buffer* buffers, int first_written) {
  int slot, other;
  for (slot = 0; slot < EFX_SLOTS; ++slot) {
    const uintptr_t start = (uintptr_t)call->pointers[slot], end = start + (uintptr_t)buffers[slot].bytes;
    if (buffers[slot].bytes == 0) continue;
    if (start == 0) return EFX_ERROR_NULL;
    if (start % 16 != 0) return EFX_ERROR_ALIGNMENT;
    for (other = 0; other < slot && slot >= first_written; ++other) {
      const uintptr_t other_start = (uintptr_t)call->pointers[other];
      if (buffers[other].bytes == 0 || (start == other_start && (buffers[slot].may_be >> other & 1))) continue;
      if (start < other_start + (uintptr_t)buffers[other].bytes && other_start < end) return EFX_ERROR_OVERLAP;
    }
  }
  return 0;
}

typedef struct {
  const unsigned char* cubin;
  const char* name;
  int threads, shared_bytes, cluster;
  /* These are set once, atomically. Threads that race to load a kernel agree on the first one's handle. */
  void* handle;
  int most_blocks[EFX_DEVICES];
} efx_kernel;

EFX_HELPER efx_config efx_configure(const efx_kernel* kernel, int blocks, efx_attribute* attribute) {
  efx_config config = {{1, 1, 1}, {1, 1, 1}, 0, NULL, NULL, 0};
  config.grid[0] = (unsigned)blocks;
  config.block[0] = (unsigned)kernel->threads;
  config.shared_bytes = (unsigned)kernel->shared_bytes;
  config.attributes = attribute;
  config.attribute_count = attribute != NULL;
  return config;
}

EFX_HELPER int efx_check_device(int device) {
  int major = 0, minor = 0, shared_bytes = 0;
  EFX_TRY(cuDeviceGetAttribute(&major, EFX_CAPABILITY_MAJOR, device));
  EFX_TRY(cuDeviceGetAttribute(&minor, EFX_CAPABILITY_MINOR, device));
  EFX_TRY(cuDeviceGetAttribute(&shared_bytes, EFX_SHARED_BYTES_OPT_IN, device));
  if (shared_bytes < EFX_MOST_SHARED_BYTES) return EFX_ERROR_GPU;
  return major == EFX_CAPABILITY / 10 && minor >= EFX_CAPABILITY % 10 ? 0 : EFX_ERROR_GPU;
}

EFX_HELPER int efx_load_on(efx_kernel* kernel, int device) {
  void *library = NULL, *first = NULL, *function = NULL;
  void* handle = __atomic_load_n(&kernel->handle, __ATOMIC_ACQUIRE);
  int clusters = INT32_MAX;
  EFX_TRY(efx_check_device(device));
  if (handle == NULL) {
    EFX_TRY(cuLibraryLoadData(&library, kernel->cubin, NULL, NULL, 0, NULL, NULL, 0));
    EFX_TRY(cuLibraryGetKernel(&handle, library, kernel->name));
    if (!__atomic_compare_exchange_n(&kernel->handle, &first, handle, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {
      handle = first;
    }
  }
  EFX_TRY(cuKernelSetAttribute(EFX_SHARED_BYTES, kernel->shared_bytes, handle, device));
  EFX_TRY(cuKernelGetFunction(&function, handle));
  if (kernel->cluster > 1) {
    efx_attribute cluster = {EFX_CLUSTER_DIMENSION, {0, 1, 1}};
    const efx_config config = efx_configure(kernel, kernel->cluster, &cluster);
    cluster.value[0] = (unsigned)kernel->cluster;
    EFX_TRY(cuOccupancyMaxActiveClusters(&clusters, function, &config));
    if (clusters == 0) return EFX_ERROR_GPU;
  }
  __atomic_store_n(&kernel->most_blocks[device], clusters * kernel->cluster, __ATOMIC_RELEASE);
  return 0;
}

/* Loading would spoil a stream capture that is under way, but for the relaxed mode. */
EFX_HELPER int efx_load(efx_kernel* kernel, const efx_call* call) {
  int mode = EFX_CAPTURE_RELAXED, result;
  if (call->device < 0 || call->device >= EFX_DEVICES) return EFX_ERROR_GPU;
  if (__atomic_load_n(&kernel->most_blocks[call->device], __ATOMIC_ACQUIRE) != 0) return 0;
  EFX_TRY(cuThreadExchangeStreamCaptureMode(&mode));
  result = efx_load_on(kernel, call->device);
  cuThreadExchangeStreamCaptureMode(&mode);
  return result;
}

EFX_HELPER int efx_map(void* to, void* base, int64_t size_x, int64_t size_y, int64_t size_z, int64_t stride_y,
                       int64_t stride_z, int64_t box_x, int64_t box_y, int type, int swizzle, int l2_promotion) {
  const uint64_t sizes[3] = {(uint64_t)size_x, (uint64_t)size_y, (uint64_t)size_z};
  const uint64_t strides[2] = {(uint64_t)stride_y, (uint64_t)stride_z};
  const uint32_t box[3] = {(uint32_t)box_x, (uint32_t)box_y, 1}, every_element[3] = {1, 1, 1};
  return cuTensorMapEncodeTiled(to, type, 3, base, sizes, strides, box, every_element, 0, swizzle, l2_promotion, 0);
}

/* Graphs have edges for dependent launches only from CUDA 12.3 on. */
EFX_HELPER int efx_may_depend(void* stream) {
  int version = 0, capturing = 1;
  if (EFX_CAPABILITY < 90) return 0;
  if (cuDriverGetVersion(&version) == 0 && version >= 12030) return 1;
  return cuStreamIsCapturing(stream, &capturing) == 0 && !capturing;
}

EFX_HELPER int efx_launch(efx_kernel* kernel, const efx_call* call, int64_t blocks, void* parameters) {
  efx_attribute dependent = {EFX_DEPENDENT_LAUNCH, {1}};
  const int most = __atomic_load_n(&kernel->most_blocks[call->device], __ATOMIC_ACQUIRE);
  const int grid = blocks < most ? (int)blocks : most;
  efx_config config = efx_configure(kernel, grid, efx_may_depend(call->stream) ? &dependent : NULL);
  config.stream = call->stream;
  return cuLaunchKernelEx(&config, __atomic_load_n(&kernel->handle, __ATOMIC_ACQUIRE), &parameters, NULL);
}
)c";
}

}  // namespace epifuse::aot
