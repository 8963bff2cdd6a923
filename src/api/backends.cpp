#include "api/backends.h"

#include <fmt/format.h>

#include <algorithm>

#include "api/cutlass.h"
#include "api/operands.h"
#include "cpu/interpreter.h"
#include "runtime/choice.h"
#include "runtime/cutlass_runner.h"
#include "runtime/gpu_runner.h"
#include "runtime/kernel_cache.h"

namespace epifuse {
namespace {

class CpuRunner final : public Runner {
 public:
  explicit CpuRunner(const Problem& problem) : problem_(problem) {}

  void run(Bindings call, Allocator& /*allocator*/, void* /*stream*/) const override {
    const std::optional<int> flag = only_if_input(problem_);
    if (flag && !*static_cast<const bool*>(std::get<Tensor>(call.inputs[*flag]).data)) return;
    cpu::interpret(problem_.written, call.inputs, call.numbers, call.outputs);
  }

 private:
  const Problem& problem_;
};

evt::Kernel cutlass_kernel(const Compiler& compiler, std::string_view arch = {}) {
  return make_cutlass_kernel(compiler.problem(), compiler.options(), arch);
}

void check_device(Backend backend, Device device) {
  const bool on_host = device.kind == Device::Kind::Cpu;
  if (backend == Backend::Auto || on_host == (backend == Backend::Cpu)) return;
  throw OperandError(
      fmt::format("the operands are on {}, but the chosen back end runs on {}: move them, or use \"auto\"",
                  name_of(device), on_host ? "a GPU" : "the host"));
}

/// An empty `arch` is the operands' GPU, or any that is present.
GpuFacts target_gpu(const Compiler& compiler, std::string_view arch) {
  return facts_for(arch, compiler.problem().device.index);
}

/// The configuration that a call would run without tuning first.
std::string untimed_label(const Compiler& compiler, const GpuFacts& gpu) {
  return settled_label(compiler, gpu).value_or("");
}

std::string all_sources(const Executable& executable) {
  if (executable.launches.empty()) return "// The outputs are empty, so no kernel runs.\n";
  // The GEMM comes first, since it defines the wgmma that the headers, which all kernels repeat, need.
  std::vector<KernelLaunch> launches = executable.launches;
  std::ranges::stable_partition(launches,
                                [](const KernelLaunch& launch) { return launch.name.starts_with("epifuse_gemm"); });
  std::string text;
  for (const KernelLaunch& launch : launches) {
    if (!text.empty())
      text += fmt::format("\n// ---- Another kernel, {}, which is compiled on its own. ----\n\n", launch.name);
    text += launch.source;
  }
  return text;
}

const KernelLaunch& main_kernel(const Executable& executable) {
  if (executable.launches.empty()) throw OperandError("the outputs are empty, so there is no kernel to emit");
  const auto gemm = std::ranges::find_if(
      executable.launches, [](const KernelLaunch& launch) { return launch.name.starts_with("epifuse_gemm"); });
  return gemm != executable.launches.end() ? *gemm : executable.launches.back();
}

}  // namespace

std::unique_ptr<Runner> make_runner(const Compiler& compiler) {
  const Device device = compiler.problem().device;
  check_device(compiler.options().backend, device);
  if (device.kind == Device::Kind::Cpu) return std::make_unique<CpuRunner>(compiler.problem());
  if (compiler.options().backend == Backend::Cutlass) {
    return std::make_unique<CutlassRunner>(cutlass_kernel(compiler), gpu_at(device.index), compiler.options().max_sms);
  }
  return std::make_unique<GpuRunner>(compiler);
}

std::vector<std::string> configurations(const Compiler& compiler, std::string_view arch) {
  return compiler.configurations(target_gpu(compiler, arch));
}

std::vector<std::string> compiler_logs(const Compiler& compiler, std::string_view arch) {
  const GpuFacts gpu = target_gpu(compiler, arch);
  const Executable executable = compiler.build(gpu, untimed_label(compiler, gpu));
  std::vector<std::string> logs;
  logs.reserve(executable.launches.size());
  for (const KernelLaunch& launch : executable.launches) logs.push_back(compile_kernel(launch, gpu.arch()).log);
  return logs;
}

Estimate estimate(const Compiler& compiler, std::string_view arch) {
  const GpuFacts gpu = target_gpu(compiler, arch);
  return compiler.estimate(gpu, untimed_label(compiler, gpu));
}

std::string explain(const Compiler& compiler, std::string_view arch, ExplainFormat format) {
  if (compiler.options().backend == Backend::Cutlass) return cutlass_kernel(compiler, arch).explain(format);
  const GpuFacts gpu = target_gpu(compiler, arch);
  return compiler.explain(gpu, untimed_label(compiler, gpu), format);
}

std::string emit(const Compiler& compiler, std::span<const Input> inputs, Target target, std::string_view arch) {
  if (target == Target::Cutlass) {
    const evt::Kernel kernel = cutlass_kernel(compiler, arch);
    return kernel.source() + kernel.example(evaluate(compiler.problem().graph.numbers, inputs));
  }
  if (compiler.options().backend == Backend::Cutlass) throw Error("the cutlass back end's only target is cutlass");
  const GpuFacts gpu = target_gpu(compiler, arch);
  const Executable executable = compiler.build(gpu, untimed_label(compiler, gpu));
  if (target == Target::Cuda) return all_sources(executable);
  const CodeFormat format = target == Target::Ptx ? CodeFormat::Ptx : CodeFormat::Cubin;
  return compile_kernel(main_kernel(executable), gpu.arch(), format).code;
}

}  // namespace epifuse
