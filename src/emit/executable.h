// Kernels as text, and all that is needed to launch them. It holds no address, so it serves any call with its layouts.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/buffer.h"

namespace epifuse {

/// A tiled tensor map of rank 3, innermost dim first, whose box is one deep. Loads out of bounds give zeros.
struct TensorMapSpec {
  Address base;
  /// Elements are unsigned integers of 1, 2, 4 or 8 bytes, unless they are float32 that loads round to tf32.
  int element_bytes = 2;
  bool tf32 = false;
  std::array<std::int64_t, 3> sizes{};
  std::array<std::int64_t, 2> byte_strides{};
  std::array<int, 2> box{};
  /// 0, 32, 64 or 128.
  int swizzle_bytes = 0;
  /// The unit of the reads that fill L2: 128 or 256.
  int l2_promotion_bytes = 128;
};

/// Entry `index` of the graph's numbers, converted to `dtype`, which is a compute type.
struct NumberSpec {
  int index = 0;
  DType dtype = DType::Float32;
};

/// A field of the one struct that a kernel takes.
struct KernelParameter {
  std::string name;
  int offset = 0;
  std::variant<std::int32_t, std::int64_t, Address, TensorMapSpec, NumberSpec> value;
};

/// From sm_90 on every kernel waits for its predecessor by itself, so each may be launched as a dependent.
struct KernelLaunch {
  /// The `extern "C"` function in `source`.
  std::string name;
  /// It includes nothing, and no run-time size is in it.
  std::string source;
  std::vector<KernelParameter> parameters;
  /// The size of the struct, which is aligned to 128 bytes when it holds a tensor map.
  int parameter_bytes = 0;
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  /// Blocks in a cluster; the source declares it too. With more than one, any smaller multiple of it is a valid grid.
  int cluster = 1;
};

struct Executable {
  /// Names the configuration among those offered for one problem, and stays the same from run to run.
  std::string label;
  /// To be queued in order on one stream. There may be none.
  std::vector<KernelLaunch> launches;
  /// The workspace needs no initial contents.
  std::int64_t workspace_bytes = 0;
};

}  // namespace epifuse
