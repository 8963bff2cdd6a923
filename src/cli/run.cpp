// `epifuse run`.
#include <fmt/format.h>

#include <algorithm>

#include "cli/check.h"
#include "cli/commands.h"
#include "cli/device_memory.h"
#include "cli/results.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

/// Lends the memory of the results, which is all that the CPU back end asks for.
class ResultAllocator final : public Allocator {
 public:
  explicit ResultAllocator(std::span<const Result> results) : results_(results) {}

  void* output(std::size_t index, const OutputType& /*type*/) override { return results_[index].values.data; }
  void* workspace(std::size_t bytes) override {
    return workspaces_.emplace_back(cpu::allocate(DType::UInt8, {static_cast<std::int64_t>(bytes)})).data;
  }

 private:
  std::span<const Result> results_;
  std::vector<cpu::Array> workspaces_;
};

void run_on_cpu(const Program& program, const Arguments& host, std::span<const Result> results) {
  ResultAllocator allocator(results);
  program.run(host, allocator);
}

void run_on_gpu(const Gpu& gpu, const Program& program, const Arguments& host, std::span<const Result> results) {
  const DeviceScope scope(gpu);
  const DeviceArguments device = upload(host);
  DeviceAllocator allocator;
  const std::vector<Tensor> outputs = program.run(device.arguments, allocator);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const Tensor& output = outputs[index];
    if (bytes_in(output) > 0) copy_to_host(results[index].values.data, output.data, bytes_in(output));
  }
}

/// Null for the CPU.
const Gpu* choose_gpu(Backend backend) {
  if (backend == Backend::Cpu || (backend == Backend::Auto && !gpu_if_present())) return nullptr;
  return &gpu_at(0);
}

std::string place_of(const Gpu* gpu, Backend backend) {
  if (gpu != nullptr) return fmt::format("the GPU ({}, {})", gpu->facts.name, gpu->facts.arch());
  return backend == Backend::Cpu ? "the CPU" : "the CPU, since there is no GPU to use (`epifuse info` says why)";
}

void print_by_name(std::span<const Result> results, std::size_t index, std::string_view text) {
  const Result& longest = *std::ranges::max_element(results, {}, [](const Result& one) { return one.name.size(); });
  fmt::print("  {:{}}  {}\n", results[index].name, longest.name.size(), text);
}

bool check_results(const Call& call, const Arguments& host, std::span<const Result> results) {
  const std::vector<Expected> expected = expected_outputs(call.problem(host), call.options());
  bool passed = true;
  for (std::size_t index = 0; index < results.size(); ++index) {
    const Verdict verdict = check(results[index].values, expected[index]);
    print_by_name(results, index, fmt::format("{}: {}", verdict.passed ? "ok" : "WRONG", verdict.account));
    passed = passed && verdict.passed;
  }
  return passed;
}

}  // namespace

bool run_command(const Call& call, const std::string& output, bool with_check) {
  std::optional<OutputFiles> files;
  if (!output.empty()) files.emplace(result_paths(call.outputs(), output), call.input_paths());
  const Gpu* gpu = choose_gpu(call.options().backend);
  const HostArguments host = call.load();
  std::vector<Result> results;
  for (const OutputType& type : call.outputs()) results.push_back({type.name, cpu::allocate(type.dtype, type.shape)});
  if (gpu != nullptr) {
    run_on_gpu(*gpu, call.program(), host.arguments, results);
  } else {
    run_on_cpu(call.program(), host.arguments, results);
  }

  fmt::print("{} ran on {}\n", call.program().name(), place_of(gpu, call.options().backend));
  for (std::size_t index = 0; index < results.size(); ++index) {
    print_by_name(results, index, summarize(results[index].values));
  }
  if (files) {
    save(results, *files);
    fmt::print("saved in {}\n", output);
  }
  if (!with_check) return true;
  fmt::print("against the CPU reference{}:\n", gpu != nullptr ? "" : ", which is also what ran");
  const bool passed = check_results(call, host.arguments, results);
  fmt::print("check {}\n", passed ? "passed" : "failed");
  return passed;
}

}  // namespace epifuse::cli
