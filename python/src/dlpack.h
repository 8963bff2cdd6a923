// The part of DLPack 1's binary interface that the bindings read. Distributions still ship 0.x headers, which lack the
// exchange API; nanobind declares the tensor itself.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace epifuse::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::uint64_t kReadOnly = 1;
constexpr std::uint64_t kCopied = 2;

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

/// What a "dltensor_versioned" capsule holds. A "dltensor" capsule starts with the Tensor.
struct VersionedTensor {
  Version version;
  void* manager;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

/// What the capsule `type.__dlpack_c_exchange_api__` holds.
struct ExchangeApi {
  Version version;
  const ExchangeApi* previous;
  void* allocate;
  void* managed_from_object;
  void* managed_to_object;
  /// Borrows from the object, with no synchronisation. May be null. Fails with -1 and a Python exception.
  int (*tensor_from_object)(void* object, Tensor* tensor);
  void* current_stream;
};

}  // namespace epifuse::python::dlpack
