// The extension module epifuse._core. Its types are in epifuse/_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <exception>

#include "cli/cli.h"
#include "fused.h"
#include "ir/types.h"
#include "runtime/kernel_cache.h"
#include "runtime/nvcc.h"
#include "runtime/nvrtc.h"

namespace epifuse::python {
namespace {

using nb::literals::operator""_a;

constexpr int kDTypeCount = static_cast<int>(DType::Float64) + 1;

/// Python names a type by its position in `DTYPES`.
DType to_dtype(int index) {
  if (index < 0 || index >= kDTypeCount) throw nb::index_error("no such position in DTYPES");
  return static_cast<DType>(index);
}

/// Messages may quote program text or a compiler's log, which need not be UTF-8.
nb::object decode(const char* text) {
  return nb::steal(PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "replace"));
}

template <class... Details>
void set_error(const char* class_name, const Error& error, Details... details) {
  const nb::object type = nb::module_::import_("epifuse._errors").attr(class_name);
  PyErr_SetObject(type.ptr(), type(decode(error.what()), details...).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ProgramError& error) {
    set_error("ProgramError", error, error.line(), error.column());
  } catch (const OperandError& error) {
    set_error("OperandError", error);
  } catch (const DeviceError& error) {
    set_error("DeviceError", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

void init_tensor(Tensor* self, std::uintptr_t address, int dtype, Shape shape, Shape strides, int device) {
  if (shape.size() != strides.size()) throw nb::value_error("a tensor needs one stride for each size");
  const Device place = device < 0 ? Device{} : Device{Device::Kind::Cuda, device};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks give addresses as integers
  new (self) Tensor{reinterpret_cast<void*>(address), to_dtype(dtype), std::move(shape), std::move(strides), place};
}

void init_program(Fused* self, const nb::bytes& text, const nb::bytes& origin, std::optional<int> out_dtype,
                  bool fast_accum, bool tf32, bool tune, int max_sms, Backend backend) {
  Options options{.fast_accum = fast_accum, .tf32 = tf32, .tune = tune, .max_sms = max_sms, .backend = backend};
  if (out_dtype) options.out_dtype = to_dtype(*out_dtype);
  new (self) Fused({text.c_str(), text.size()}, options, origin.c_str());
}

template <auto question>
nb::list outputs(const Fused& fused, const nb::tuple& args, const nb::dict& kwargs) {
  nb::list list;
  for (const OutputType& type : (fused.*question)(args, kwargs)) {
    list.append(nb::make_tuple(type.name, name_of(type.dtype), nb::tuple(nb::cast(type.shape))));
  }
  return list;
}

nb::bytes emit(const Fused& fused, const nb::tuple& args, const nb::dict& kwargs, Target target,
               std::string_view arch) {
  const std::string code = fused.emit(args, kwargs, target, arch);
  return nb::bytes(code.data(), code.size());
}

int run_command(const std::vector<nb::bytes>& arguments) {
  std::vector<const char*> argv;
  argv.reserve(arguments.size() + 1);
  for (const nb::bytes& argument : arguments) argv.push_back(argument.c_str());
  argv.push_back(nullptr);
  const nb::gil_scoped_release release;
  return cli::main(static_cast<int>(arguments.size()), argv.data());
}

void define_program(nb::module_& module) {
  nb::enum_<Backend>(module, "Backend")
      .value("auto", Backend::Auto)
      .value("hopper", Backend::Hopper)
      .value("portable", Backend::Portable)
      .value("cutlass", Backend::Cutlass)
      .value("cpu", Backend::Cpu);
  nb::enum_<Target>(module, "Target")
      .value("cuda", Target::Cuda)
      .value("ptx", Target::Ptx)
      .value("cubin", Target::Cubin)
      .value("cutlass", Target::Cutlass);
  nb::class_<Estimate>(module, "Estimate")
      .def_ro("microseconds", &Estimate::microseconds)
      .def_ro("product_microseconds", &Estimate::product_microseconds)
      .def_ro("repack_microseconds", &Estimate::repack_microseconds)
      .def_ro("sweep_microseconds", &Estimate::sweep_microseconds)
      .def_ro("kernels", &Estimate::kernels)
      .def_ro("temporary_bytes", &Estimate::temporary_bytes)
      .def_ro("scattered_bytes", &Estimate::scattered_bytes)
      .def_ro("tiles", &Estimate::tiles)
      .def_ro("sms", &Estimate::sms);
  nb::class_<Fused>(module, "Program")
      .def("__init__", init_program, "text"_a, "origin"_a, "out_dtype"_a.none(), "fast_accum"_a, "tf32"_a, "tune"_a,
           "max_sms"_a, "backend"_a)
      .def_prop_ro("name", [](const Fused& fused) { return fused.program().name(); })
      .def_prop_ro("parameters", [](const Fused& fused) { return fused.program().parameters(); })
      .def_prop_ro("takes_accum", [](const Fused& fused) { return fused.program().takes_accum(); })
      .def("run", &Fused::run)
      .def("launch", &Fused::launch)
      .def("outputs", outputs<&Fused::outputs>)
      .def("traced_outputs", outputs<&Fused::traced_outputs>)
      .def("explain", &Fused::explain)
      .def("estimate", &Fused::estimate)
      .def("compiler_logs", &Fused::compiler_logs)
      .def("configurations", &Fused::configurations)
      .def("emit", emit);
}

void define_module(nb::module_& module) {
  // Adapters, and the frameworks behind them, are kept until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);

  nb::list dtypes;
  for (int i = 0; i < kDTypeCount; ++i) dtypes.append(name_of(to_dtype(i)));
  module.attr("DTYPES") = nb::tuple(dtypes);
  module.attr("VERSION") = EPIFUSE_VERSION;

  nb::class_<Tensor>(module, "Tensor", nb::dynamic_attr())
      .def("__init__", init_tensor, "address"_a, "dtype"_a, "shape"_a, "strides"_a, "device"_a);
  define_program(module);
  module.def("host_array", [](const Shape& shape, int dtype) { return host_array(to_dtype(dtype), shape); });
  module.def("reset_adapters", Adapter::reset);
  module.def("add_nvrtc_folder", [](const nb::bytes& folder) { add_nvrtc_folder(folder.c_str()); });
  module.def("compile_count", compile_count);
  module.def("add_cutlass_folder", [](const nb::bytes& folder) { add_cutlass_folder(folder.c_str()); });
  module.def("main", run_command);
}

}  // namespace
}  // namespace epifuse::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's signature
NB_MODULE(_core, module) { epifuse::python::define_module(module); }
