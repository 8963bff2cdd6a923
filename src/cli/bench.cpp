// `epifuse bench`, by the method of bench/race.py, which gives the reasons.
#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>

#include "cli/commands.h"
#include "cli/cublas.h"
#include "cli/device_memory.h"
#include "cli/input_error.h"
#include "ir/types.h"
#include "runtime/timing.h"

namespace epifuse::cli {
namespace {

/// The copies of the operands together outgrow L2, so that every call reads from memory.
constexpr std::int64_t kColdBytes = 160 << 20;
constexpr std::int64_t kMostCopies = 64;
/// As shares of one timed run. An idle card starts on a boosted clock.
constexpr double kWarmUp = 1.5;
constexpr double kSettle = 0.3;

struct Contestant {
  std::string_view name;
  /// What it must read and write at least.
  std::size_t bytes = 0;
  Replay replay;
  std::vector<double> runs;

  [[nodiscard]] double seconds() const { return (runs[0] + runs[1]) / 2; }
};

std::vector<DeviceArguments> cold_copies(const Call& call) {
  HostArguments host = call.load();
  std::int64_t bytes = 1;
  for (const Tensor* tensor : tensors_of(host.arguments)) bytes += static_cast<std::int64_t>(bytes_in(*tensor));
  std::vector<DeviceArguments> copies(std::clamp<std::int64_t>(ceil_div(kColdBytes, bytes), 2, kMostCopies));
  for (DeviceArguments& copy : copies) copy = upload(host.arguments);
  return copies;
}

/// Of the inputs that the program reads, and its outputs.
std::size_t least_bytes(const Problem& problem) {
  std::set<int> used;
  for (const Node& node : problem.written.nodes) {
    if (node.kind == NodeKind::Input) used.insert(node.index);
  }
  std::size_t bytes = 0;
  for (const int index : used) bytes += bytes_in(std::get<Tensor>(problem.inputs[index]));
  for (const Tensor& output : problem.outputs) bytes += bytes_in(output);
  return bytes;
}

/// The first call runs by itself, since it may compile, tune and allocate.
Replay capture(cu::Stream stream, const std::vector<DeviceArguments>& copies,
               const std::function<void(const Arguments&)>& queue) {
  queue(copies[0].arguments);
  synchronize(stream);
  return {stream, static_cast<int>(copies.size()), [&](int call) { queue(copies[call].arguments); }};
}

/// In the order ABBA.
void time_in_turn(std::vector<Contestant>& field, double seconds) {
  const auto time = [&](Contestant& contestant) {
    contestant.replay.sustain(kSettle * seconds);
    contestant.runs.push_back(contestant.replay.sustain(seconds));
  };
  field.front().replay.sustain(kWarmUp * seconds);
  std::for_each(field.begin(), field.end(), time);
  std::for_each(field.rbegin(), field.rend(), time);
}

void print_table(const std::vector<Contestant>& field, const Product& product) {
  double operations = 0;
  for (const Stretch& stretch : product.stretches) {
    for (const std::optional<Factor>& b : stretch.b) {
      if (b) operations += 2 * static_cast<double>(element_count(b->shape)) * static_cast<double>(product.m());
    }
  }
  fmt::print("{:22}{:>10}{:>10}{:>12}{:>8}{:>8}\n", "", "us", "TFLOP/s", "bytes", "GB/s", "spread");
  for (const Contestant& one : field) {
    const auto [least, most] = std::ranges::minmax(one.runs);
    fmt::print("{:22}{:10.1f}{:10.1f}{:>12}{:8.0f}{:7.1f}%\n", one.name, one.seconds() * 1e6,
               operations / one.seconds() * 1e-12, format_bytes(one.bytes),
               static_cast<double>(one.bytes) / one.seconds() * 1e-9, (most / least - 1) * 100);
  }
  if (field.size() > 1) {
    fmt::print("ratio {:.3f}: epifuse's time over the bare matmul's\n", field[0].seconds() / field[1].seconds());
  }
}

}  // namespace

void bench_command(const Call& call, double seconds) {
  const Arguments layouts = call.layouts();
  const Problem problem = call.problem(layouts);
  if (call.options().backend == Backend::Cpu) refuse("bench times a GPU, so it cannot take --backend cpu");
  if (element_count(problem.product.rows) == 0 || problem.product.n() == 0)
    refuse("the product is empty, so there is nothing to time");
  const Gpu& gpu = gpu_at(0);
  const DeviceScope scope(gpu);
  const Owned stream = create_stream();
  const std::vector<DeviceArguments> copies = cold_copies(call);
  fmt::print("{} on {}: {}\n", call.program().name(), gpu.facts.name, describe(problem.product));

  DeviceAllocator allocator;
  std::optional<BareMatmul> bare;
  std::vector<Contestant> field;
  const auto ours = [&](const Arguments& copy) { call.program().run(copy, allocator, stream.get()); };
  field.push_back({"epifuse", least_bytes(problem), capture(stream.get(), copies, ours)});
  try {
    const BareMatmul& matmul = bare.emplace(problem.product, call.options());
    const auto theirs = [&](const Arguments& copy) { matmul.queue(call.bind(copy).inputs, stream.get()); };
    std::size_t operand_bytes = 0;
    for (const Factor* factor : problem.product.factors())
      operand_bytes += bytes_in(std::get<Tensor>(problem.inputs[factor->buffer.index]));
    field.push_back(
        {"cuBLASLt, bare matmul", operand_bytes + matmul.output_bytes(), capture(stream.get(), copies, theirs)});
  } catch (const Error& error) {
    fmt::print("no race: {}\n", error.what());
  }
  time_in_turn(field, seconds);
  print_table(field, problem.product);
}

}  // namespace epifuse::cli
