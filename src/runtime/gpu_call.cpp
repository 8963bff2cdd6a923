#include "runtime/gpu_call.h"

#include <fmt/core.h>

#include <cstdio>
#include <mutex>

#include "runtime/environment.h"
#include "runtime/tuner.h"

namespace epifuse {
namespace {

/// Trials that overlapped would spoil each other's timings.
struct TuningTurn {
  std::mutex mutex;
};

}  // namespace

GpuCall::GpuCall(const Compiler& compiler, const Options& options)
    : gpu_(gpu_at(compiler.problem().product.a.device.index)),
      workload_{compiler, options, gpu_.facts},
      settled_label_(settled_label(workload_)) {}

void GpuCall::run(const Arguments& arguments, std::span<const Tensor> outputs, std::span<const Number> numbers,
                  Allocator& allocator, cu::Stream stream) const {
  const DeviceScope scope(gpu_);
  Bindings call{arguments.a.data, arguments.b.data, arguments.inputs, outputs, numbers};
  if (arguments.a_tail) call.a_tail = arguments.a_tail->data;
  const Launcher& launcher = choose_launcher(call, stream);
  if (launcher.workspace_bytes() > 0) call.workspace = allocator.workspace(launcher.workspace_bytes());
  launcher.launch(call, stream);
}

const Launcher& GpuCall::choose_launcher(const Bindings& call, cu::Stream stream) const {
  if (const Launcher* ready = launcher_.peek()) return *ready;
  const auto load = [&](const std::string& label) { return Launcher(workload_.build(label), gpu_); };
  if (settled_label_) return launcher_.get([&] { return load(*settled_label_); });
  if (is_capturing(stream)) return untuned_.get([&] { return load(settled_label(workload_).value_or("")); });
  return launcher_.get([&] { return load(tuned_label(call, stream)); });
}

std::string GpuCall::tuned_label(const Bindings& call, cu::Stream stream) const {
  if (workload_.configurations().size() == 1) return "";
  const std::lock_guard turn(process_wide<TuningTurn>().mutex);
  if (std::optional<std::string> tuned_meanwhile = settled_label(workload_)) return *tuned_meanwhile;
  try {
    return tune(workload_, gpu_, call, stream).label();
  } catch (const cu::OutOfMemory& error) {
    if (is_logged("tune")) fmt::print(stderr, "epifuse: not tuned: {}\n", error.what());
    return "";
  }
}

}  // namespace epifuse
