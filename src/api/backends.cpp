#include "api/backends.h"

#include <fmt/format.h>

#include <algorithm>

#include "api/cutlass.h"
#include "api/operands.h"
#include "cpu/interpreter.h"
#include "ir/types.h"
#include "runtime/cutlass_call.h"
#include "runtime/gpu_call.h"
#include "runtime/kernel_cache.h"

namespace epifuse {
namespace {

class CpuRunner final : public Runner {
 public:
  explicit CpuRunner(const Job& job) : graph_(job.problem->graph) {}

  void run(const Arguments& arguments, std::span<const Tensor> outputs, std::span<const Number> numbers,
           Allocator& /*allocator*/, void* /*stream*/) const override {
    cpu::interpret(graph_, make_product(arguments.a, arguments.b, arguments.a_tail), arguments.inputs, numbers,
                   outputs);
  }

 private:
  const Graph& graph_;
};

class GpuRunner final : public Runner {
 public:
  explicit GpuRunner(const Job& job) : call_(job.compiler, job.options) {}

  void run(const Arguments& arguments, std::span<const Tensor> outputs, std::span<const Number> numbers,
           Allocator& allocator, void* stream) const override {
    call_.run(arguments, outputs, numbers, allocator, stream);
  }

 private:
  GpuCall call_;
};

evt::Kernel cutlass_kernel(const Job& job, std::string_view arch = {}) {
  return make_cutlass_kernel(*job.problem, job.parameters, job.options, arch);
}

class CutlassRunner final : public Runner {
 public:
  explicit CutlassRunner(const Job& job)
      : call_(cutlass_kernel(job), gpu_at(job.problem->product.a.device.index), job.options.max_sms) {}

  void run(const Arguments& arguments, std::span<const Tensor> outputs, std::span<const Number> numbers,
           Allocator& allocator, void* stream) const override {
    call_.run({arguments.a.data, arguments.b.data, arguments.inputs, outputs, numbers}, allocator, stream);
  }

 private:
  CutlassCall call_;
};

void check_device(Backend backend, const Tensor& a) {
  const bool on_host = a.device.kind == Device::Kind::Cpu;
  if (backend == Backend::Auto || on_host == (backend == Backend::Cpu)) return;
  throw OperandError(
      fmt::format("a ({}) is on {}, but the chosen back end runs on {}: move the operands, or use \"auto\"",
                  describe(a.dtype, a.shape), name_of(a.device), on_host ? "a GPU" : "the host"));
}

/// An empty `arch` is the operands' GPU, or any that is present.
Workload workload_for(const Job& job, std::string_view arch) {
  return {job.compiler, job.options, facts_for(arch, job.problem->product.a.device.index)};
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

std::unique_ptr<Runner> make_runner(const Job& job) {
  const Tensor& a = job.problem->product.a;
  check_device(job.options.backend, a);
  if (a.device.kind == Device::Kind::Cpu) return std::make_unique<CpuRunner>(job);
  if (job.options.backend == Backend::Cutlass) return std::make_unique<CutlassRunner>(job);
  return std::make_unique<GpuRunner>(job);
}

std::vector<std::string> configurations(const Job& job, std::string_view arch) {
  return workload_for(job, arch).configurations();
}

std::vector<std::string> compiler_logs(const Job& job, std::string_view arch) {
  const Workload workload = workload_for(job, arch);
  const Executable executable = workload.build(settled_label(workload).value_or(""));
  std::vector<std::string> logs;
  logs.reserve(executable.launches.size());
  for (const KernelLaunch& launch : executable.launches)
    logs.push_back(compile_kernel(launch, workload.gpu.arch()).log);
  return logs;
}

std::string explain(const Job& job, std::string_view arch) {
  if (job.options.backend == Backend::Cutlass) return cutlass_kernel(job, arch).explain();
  const Workload workload = workload_for(job, arch);
  return job.compiler.explain(workload.gpu, job.options, settled_label(workload).value_or(""));
}

std::string emit(const Job& job, std::span<const Input> inputs, Target target, std::string_view arch) {
  if (target == Target::Cutlass) {
    const evt::Kernel kernel = cutlass_kernel(job, arch);
    return kernel.source() + kernel.example(evaluate(job.problem->graph.numbers, inputs));
  }
  if (job.options.backend == Backend::Cutlass) throw Error("the cutlass back end's only target is cutlass");
  const Workload workload = workload_for(job, arch);
  const Executable executable = workload.build(settled_label(workload).value_or(""));
  if (target == Target::Cuda) return all_sources(executable);
  const CodeFormat format = target == Target::Ptx ? CodeFormat::Ptx : CodeFormat::Cubin;
  return compile_kernel(main_kernel(executable), workload.gpu.arch(), format).code;
}

}  // namespace epifuse
