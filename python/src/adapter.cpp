#include "adapter.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <deque>
#include <new>
#include <string_view>
#include <unordered_map>

#include "epifuse/error.h"
#include "ir/types.h"

namespace epifuse::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr std::array<std::pair<DType, Code>, 12> kCodes{{
    {DType::Bool, Code::Bool},
    {DType::UInt8, Code::UInt},
    {DType::Int8, Code::Int},
    {DType::Int16, Code::Int},
    {DType::Int32, Code::Int},
    {DType::Int64, Code::Int},
    {DType::Float8E4M3, Code::Float8_E4M3FN},
    {DType::Float8E5M2, Code::Float8_E5M2},
    {DType::Float16, Code::Float},
    {DType::BFloat16, Code::Bfloat},
    {DType::Float32, Code::Float},
    {DType::Float64, Code::Float},
}};

nb::dlpack::dtype to_dlpack(DType dtype) {
  const Code code = std::ranges::find(kCodes, dtype, &std::pair<DType, Code>::first)->second;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * bytes_of(dtype)), 1};
}

[[noreturn]] void refuse(nb::handle name, std::string_view reason) {
  throw OperandError(fmt::format("{} {}", nb::str(name).c_str(), reason));
}

DType dtype_of(const dlpack::Tensor& tensor, nb::handle name) {
  for (const auto& [dtype, code] : kCodes) {
    if (tensor.dtype.code == static_cast<std::uint8_t>(code) && tensor.dtype == to_dlpack(dtype)) return dtype;
  }
  refuse(name, fmt::format("has a type that epifuse does not support (DLPack code {}, {} bits, {} lanes)",
                           tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes));
}

Device device_of(const dlpack::Tensor& tensor, nb::handle name) {
  switch (tensor.device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return {Device::Kind::Cuda, tensor.device.device_id};
    default:
      refuse(name, fmt::format("is on DLPack device type {}; epifuse runs on CUDA and the CPU only",
                               tensor.device.device_type));
  }
}

Tensor from_dlpack(const dlpack::Tensor& tensor, nb::handle name) {
  Shape shape(tensor.shape, tensor.shape + tensor.ndim);
  Shape strides = tensor.strides ? Shape(tensor.strides, tensor.strides + tensor.ndim) : contiguous_strides(shape);
  return {static_cast<char*>(tensor.data) + tensor.byte_offset, dtype_of(tensor, name), std::move(shape),
          std::move(strides), device_of(tensor, name)};
}

/// The capsule is left unconsumed, so it frees the tensor when it is dropped.
Tensor from_capsule(nb::handle capsule, nb::handle name, Access access) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    if (access == Access::Write) {
      refuse(name, "may be read-only: its DLPack is older than version 1, and does not say. Leave it out of out=");
    }
    return from_dlpack(*static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor")), name);
  }
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) refuse(name, "did not give a DLPack capsule");
  const auto* held = static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (held->version.major != dlpack::kMajorVersion) {
    refuse(name, fmt::format("uses DLPack {}, and epifuse reads version 1", held->version.major));
  }
  if (access == Access::Write && (held->flags & (dlpack::kReadOnly | dlpack::kCopied))) refuse(name, "is read-only");
  return from_dlpack(held->tensor, name);
}

const dlpack::ExchangeApi* exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api && api->version.major != dlpack::kMajorVersion) api = api->previous;
  return api && api->tensor_from_object ? api : nullptr;
}

nb::object optional_method(nb::handle adapter, const char* name) {
  nb::object method = adapter.attr(name);
  return method.is_none() ? nb::object() : method;
}

nb::tuple to_tuple(const Shape& shape) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(shape)));
  if (!tuple) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(shape); ++i)
    PyTuple_SetItem(tuple.ptr(), i, nb::int_(shape[i]).release().ptr());
  return tuple;
}

/// Adapters name a GPU by its index, and the host by -1.
int to_index(const Device& device) { return device.kind == Device::Kind::Cuda ? device.index : -1; }

struct Registry {
  /// Only grows, because a call on another thread may be using any of them.
  std::deque<Adapter> adapters;
  std::unordered_map<PyObject*, const Adapter*> by_type;
};

/// Never destroyed: its references must not be dropped after the interpreter has gone.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

const Adapter& Adapter::of(nb::handle value) {
  const nb::handle type = value.type();
  auto& [adapters, by_type] = registry();
  if (const auto found = by_type.find(type.ptr()); found != by_type.end()) return *found->second;
  Adapter adapter(type, nb::module_::import_("epifuse._adapters").attr("adapter_for")(type));
  return *(by_type[type.ptr()] = &adapters.emplace_back(std::move(adapter)));
}

void Adapter::reset() { registry().by_type.clear(); }

Adapter::Adapter(nb::handle type, nb::handle adapter)
    : type_(nb::borrow(type)),
      adapter_(nb::borrow(adapter)),
      layout_(adapter.attr("layout")),
      read_(adapter.attr("read")),
      write_(adapter.attr("write")),
      stream_(adapter.attr("stream")),
      empty_(adapter.attr("empty")),
      result_(optional_method(adapter, "result")),
      storage_(optional_method(adapter, "storage")),
      storage_offset_(optional_method(adapter, "storage_offset")),
      has_streams_(nb::cast<bool>(adapter.attr("has_streams"))),
      exchange_(exchange_api(type)) {}

Tensor Adapter::unwrap(nb::handle view, nb::handle name, Access access) const {
  if (nb::isinstance<Tensor>(view)) return nb::cast<const Tensor&>(view);
  if (PyCapsule_CheckExact(view.ptr())) return from_capsule(view, name, access);
  const dlpack::ExchangeApi* exchange = of(view).exchange_;
  dlpack::Tensor tensor;
  if (exchange && exchange->tensor_from_object(view.ptr(), &tensor) == 0) {
    try {
      return from_dlpack(tensor, name);
    } catch (const OperandError&) {  // NOLINT(bugprone-empty-catch): the adapter says it better, below
    }
  }
  PyErr_Clear();
  return nb::cast<Tensor>(adapter_.attr("describe")(view, name));
}

void Adapter::check_storage(nb::handle view, const Tensor& tensor, nb::handle name) const {
  static const nb::handle nbytes = PyUnicode_InternFromString("nbytes");
  auto last = nb::cast<std::int64_t>(storage_offset_(view));
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) last += (tensor.shape[dim] - 1) * tensor.strides[dim];
  const std::int64_t needed = (last + 1) * bytes_of(tensor.dtype);
  const auto held = nb::cast<std::int64_t>(storage_(view).attr(nbytes)());
  if (needed > held) {
    refuse(name, fmt::format("needs {} bytes of a storage that has {}: it was freed or shrunk, as FSDP does to a "
                             "parameter outside its module's call",
                             needed, held));
  }
}

Input Adapter::input(nb::handle value, nb::handle name, Access access, Owners& owners) const {
  const nb::object& method = access == Access::Read ? read_ : access == Access::Write ? write_ : layout_;
  const nb::object view = method(value, name);
  if (const auto number = as_number(view, name)) return *number;
  Tensor tensor = unwrap(view, name, access);
  if (access != Access::Layout && element_count(tensor.shape) != 0) {
    if (storage_) check_storage(view, tensor, name);
    if (!tensor.data) refuse(name, "has no data");
  }
  if (!view.is(value)) owners.push_back(view);
  return tensor;
}

void Adapter::share(nb::handle value, void* stream) const {
  adapter_.attr("share")(value, reinterpret_cast<std::uintptr_t>(stream));
}

void Adapter::take_back(const Device& device, void* stream) const {
  adapter_.attr("take_back")(device.index, reinterpret_cast<std::uintptr_t>(stream));
}

void* Adapter::stream(const Device& device) const {
  if (device.kind != Device::Kind::Cuda) return nullptr;
  void* const stream = PyLong_AsVoidPtr(stream_(device.index).ptr());
  if (PyErr_Occurred()) throw nb::python_error();
  return stream;
}

std::pair<nb::object, void*> Adapter::empty(DType dtype, const Shape& shape, const Device& device) const {
  static const nb::handle name = nb::str("a new output").release();
  nb::object tensor =
      empty_(to_tuple(shape), to_tuple(contiguous_strides(shape)), static_cast<int>(dtype), to_index(device));
  const Adapter& maker = of(tensor);
  Owners owners;
  // A framework with storages hands its tensors over as they are, and a new one needs no checks.
  void* const data = maker.storage_ ? maker.unwrap(tensor, name, Access::Read).data
                                    : std::get<Tensor>(maker.input(tensor, name, Access::Read, owners)).data;
  return {std::move(tensor), data};
}

nb::object Adapter::result(nb::handle tensor, nb::handle a) const {
  return result_ ? result_(tensor, a) : nb::borrow(tensor);
}

void Adapter::mark_written(nb::handle value) const { adapter_.attr("mark_written")(value); }

std::optional<Number> as_number(nb::handle value, nb::handle name) {
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  if (PyFloat_CheckExact(value.ptr())) return PyFloat_AsDouble(value.ptr());
  if (!PyLong_CheckExact(value.ptr())) return std::nullopt;
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow)
    refuse(name, "is an integer that does not fit in int64; pass a smaller one, or a float where one will do");
  return integer;
}

nb::object host_array(DType dtype, const Shape& shape) {
  static constexpr std::align_val_t kAlignment{256};  // DLPack's; some consumers copy what is less aligned
  void* const data = ::operator new(element_count(shape) * bytes_of(dtype), kAlignment);
  const nb::capsule owner(data, [](void* memory) noexcept { ::operator delete(memory, kAlignment); });
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  return nb::ndarray<nb::array_api>(data, sizes.size(), sizes.data(), owner, nullptr, to_dlpack(dtype),
                                    nb::device::cpu::value)
      .cast();
}

}  // namespace epifuse::python
