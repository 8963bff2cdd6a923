// The C++ face of the adapters in epifuse._adapters, which hold all that differs between frameworks.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "dlpack.h"
#include "epifuse/tensor.h"

namespace epifuse::python {

namespace nb = nanobind;

/// Keeps alive the objects whose memory a call uses.
using Owners = std::vector<nb::object>;

/// What a call does with a tensor.
enum class Access : std::uint8_t { Layout, Read, Write };

/// All members need the GIL.
class Adapter {
 public:
  /// The adapter for `value`'s type.
  static const Adapter& of(nb::handle value);
  /// Forgets which adapter serves which type.
  static void reset();

  Adapter(nb::handle type, nb::handle adapter);

  [[nodiscard]] bool same_framework(const Adapter& other) const { return adapter_.is(other.adapter_); }
  /// False where only DLPack is known of the framework, so that its work may be on any stream.
  [[nodiscard]] bool has_streams() const { return has_streams_; }

  /// A tensor, or a number where the framework has scalars of its own. Errors name the operand `name`.
  Input input(nb::handle value, nb::handle name, Access access, Owners& owners) const;
  /// The tensor behind a plain one of the framework's, or behind what one of the adapter's methods returned.
  [[nodiscard]] Tensor unwrap(nb::handle view, nb::handle name, Access access) const;
  /// Makes `stream` wait for the work that this framework has queued on `value`.
  void share(nb::handle value, void* stream) const;
  /// Makes this framework's later work, and its reuse of freed memory, wait for what is queued on `stream`.
  void take_back(const Device& device, void* stream) const;
  [[nodiscard]] void* stream(const Device& device) const;

  /// A new contiguous tensor, and its address.
  [[nodiscard]] std::pair<nb::object, void*> empty(DType dtype, const Shape& shape, const Device& device) const;
  /// What the caller gets for `tensor`, which came from `empty`; `a` is the call's first operand.
  [[nodiscard]] nb::object result(nb::handle tensor, nb::handle a) const;
  void mark_written(nb::handle value) const;

 private:
  /// Refuses a view, not empty, that reaches past the end of its storage.
  void check_storage(nb::handle view, const Tensor& tensor, nb::handle name) const;

  /// Held so that no other type takes its address, by which the adapter is found.
  nb::object type_;
  nb::object adapter_;
  nb::object layout_, read_, write_, stream_, empty_;
  /// Null where the adapter has None.
  nb::object result_, storage_, storage_offset_;
  bool has_streams_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
};

/// Nothing if `value` is not a Python bool, int or float.
std::optional<Number> as_number(nb::handle value, nb::handle name);

/// Uninitialised host memory as an object with DLPack.
nb::object host_array(DType dtype, const Shape& shape);

}  // namespace epifuse::python
