#include "runtime/gpu_runner.h"

#include <fmt/core.h>

#include <cstdio>
#include <mutex>

#include "runtime/choice.h"
#include "runtime/environment.h"
#include "runtime/tuner.h"

namespace epifuse {
namespace {

/// Trials that overlapped would spoil each other's timings.
struct TuningTurn {
  std::mutex mutex;
};

}  // namespace

GpuRunner::GpuRunner(const Compiler& compiler)
    : gpu_(gpu_at(compiler.problem().device.index)), compiler_(compiler), whole_gpu_(compiler_, gpu_) {}

void GpuRunner::run(Bindings call, Allocator& allocator, cu::Stream stream) const {
  const DeviceScope scope(gpu_);
  const Launcher& launcher = launchers_for(stream).choose(call, stream);
  if (launcher.workspace_bytes() > 0) call.workspace = allocator.workspace(launcher.workspace_bytes());
  launcher.launch(call, stream);
}

const GpuRunner::Launchers& GpuRunner::launchers_for(cu::Stream stream) const {
  const std::optional<int> sms = green_context_sms(stream);
  if (!sms) return whole_gpu_;
  return *green_contexts_.get(*sms, [&] {
    Gpu partition = gpu_;
    partition.facts.sms = *sms;
    return std::make_unique<Launchers>(compiler_, partition);
  });
}

GpuRunner::Launchers::Launchers(const Compiler& compiler, Gpu gpu)
    : compiler_(compiler), gpu_(std::move(gpu)), settled_label_(settled_label(compiler_, gpu_.facts)) {}

const Launcher& GpuRunner::Launchers::choose(const Bindings& call, cu::Stream stream) const {
  if (const Launcher* ready = launcher_.peek()) return *ready;
  const auto load = [&](const std::string& label) { return Launcher(compiler_.build(gpu_.facts, label), gpu_); };
  if (settled_label_) return launcher_.get([&] { return load(*settled_label_); });
  if (is_capturing(stream))
    return untuned_.get([&] { return load(settled_label(compiler_, gpu_.facts).value_or("")); });
  return launcher_.get([&] { return load(tuned_label(call, stream)); });
}

std::string GpuRunner::Launchers::tuned_label(const Bindings& call, cu::Stream stream) const {
  if (compiler_.configurations(gpu_.facts).size() == 1) return "";
  const std::lock_guard turn(process_wide<TuningTurn>().mutex);
  if (std::optional<std::string> tuned_meanwhile = settled_label(compiler_, gpu_.facts)) return *tuned_meanwhile;
  try {
    return tune(compiler_, gpu_, call, stream).label();
  } catch (const cu::OutOfMemory& error) {
    if (is_logged("tune")) fmt::print(stderr, "epifuse: not tuned: {}\n", error.what());
    return "";
  }
}

}  // namespace epifuse
