#include "api/backends.h"

#include <fmt/format.h>

#include "api/operands.h"
#include "cpu/interpreter.h"
#include "ir/types.h"

namespace epifuse {
namespace {

class CpuRunner final : public Runner {
 public:
  explicit CpuRunner(const Job& job) : graph_(job.problem->graph) {}

  void run(const Arguments& arguments, std::span<const Tensor> outputs, std::span<const Number> numbers,
           Allocator& /*allocator*/, void* /*stream*/) const override {
    cpu::interpret(graph_, make_product(arguments.a, arguments.b), arguments.inputs, numbers, outputs);
  }

 private:
  const Graph& graph_;
};

void check_device(Backend backend, const Tensor& a) {
  const bool on_host = a.device.kind == Device::Kind::Cpu;
  if (backend == Backend::Auto || on_host == (backend == Backend::Cpu)) return;
  throw OperandError(
      fmt::format("a ({}) is on {}, but the chosen back end runs on {}: move the operands, or use \"auto\"",
                  describe(a.dtype, a.shape), name_of(a.device), on_host ? "a GPU" : "the host"));
}

[[noreturn]] void no_gpu_back_end() { throw DeviceError("this build of epifuse has no GPU back end"); }

}  // namespace

std::unique_ptr<Runner> make_runner(const Job& job) {
  const Tensor& a = job.problem->product.a;
  check_device(job.options.backend, a);
  if (a.device.kind == Device::Kind::Cpu) return std::make_unique<CpuRunner>(job);
  no_gpu_back_end();
}

std::string explain(const Job& /*job*/, std::string_view /*arch*/) { no_gpu_back_end(); }

std::string emit(const Job& /*job*/, Target /*target*/, std::string_view /*arch*/) { no_gpu_back_end(); }

}  // namespace epifuse
