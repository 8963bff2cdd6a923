#include "runtime/tuning_record.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "ir/types.h"
#include "runtime/digest.h"
#include "runtime/disk_cache.h"
#include "runtime/once.h"

namespace epifuse {
namespace {

/// A record is this and the label. Keys hold it too, so that releases which share a folder keep their own records.
constexpr std::string_view kFormat = "epifuse tuning record 1\n";

/// So that a process tunes a bucket once even if the disk keeps nothing.
struct Records {
  std::mutex mutex;
  std::map<std::string, std::string> labels;
};

std::string buckets_of(Shape shape) {
  for (std::int64_t& size : shape) size = size_bucket(size);
  return fmt::format("[{}]", fmt::join(shape, " "));
}

char dim_kind(std::int64_t size, std::int64_t stride, int element_bytes) {
  if (size == 1 || stride == 0) return 'b';
  if (stride == 1) return 'c';
  return stride > 0 && stride * element_bytes % kAlignment == 0 ? 'a' : 'u';
}

/// It says whether the start is aligned, and whether each dim is broadcast, contiguous, aligned or unaligned.
std::string layout_kind(const Tensor& tensor, std::int64_t offset = 0) {
  const bool aligned =
      (reinterpret_cast<std::uintptr_t>(tensor.data) + offset * bytes_of(tensor.dtype)) % kAlignment == 0;
  std::string kind = fmt::format("{}{} {} ", name_of(tensor.dtype), buckets_of(tensor.shape), aligned);
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    kind += dim_kind(tensor.shape[dim], tensor.strides[dim], bytes_of(tensor.dtype));
  }
  return kind + ";";
}

/// Leaves out the inputs that are only multiplied, so that `accum` and `a @ b` share their records.
std::vector<int> inputs_beside_factors(const Problem& problem) {
  std::vector<int> inputs;
  for (int index = 0; index < std::ssize(problem.inputs); ++index) {
    const auto reads = [&](const Node& node) { return node.kind == NodeKind::Input && node.index == index; };
    if (!problem.product.multiplies({Buffer::Kind::Input, index}) || std::ranges::any_of(problem.graph.nodes, reads)) {
      inputs.push_back(index);
    }
  }
  return inputs;
}

std::string operands_kind(const Problem& problem, const std::vector<int>& inputs) {
  std::string kind;
  for (const Factor* factor : problem.product.factors()) kind += layout_kind(*factor, factor->offset);
  for (const int index : inputs) {
    const auto* tensor = std::get_if<Tensor>(&problem.inputs[index]);
    kind += tensor != nullptr ? layout_kind(*tensor) : "number;";
  }
  for (const Tensor& output : problem.outputs) kind += layout_kind(output);
  return kind;
}

/// The graph stands for the program, so that a file tuned on the command line serves the same function in Python.
std::string graph_kind(const Graph& graph, const std::vector<int>& inputs) {
  std::string kind;
  for (const Node& node : graph.nodes) {
    kind += fmt::format("{} {} {} {} {} {} {} {} ({}) ({});", static_cast<int>(node.kind), info(node.op).name,
                        static_cast<int>(node.reduction), name_of(node.dtype), name_of(node.target), node.step,
                        node.kind == NodeKind::Input ? std::ranges::find(inputs, node.index) - inputs.begin() : 0,
                        buckets_of(node.shape), fmt::join(node.operands, " "), fmt::join(node.dims, " "));
  }
  for (const GraphOutput& output : graph.outputs) kind += fmt::format("{};", output.node);
  return kind;
}

CacheKey key_of(const Compiler& compiler, const GpuFacts& gpu) {
  const Options& options = compiler.options();
  const std::string setting = fmt::format("{} {} {} {} {} {} {}", options.fast_accum, options.tf32, options.max_sms,
                                          static_cast<int>(options.backend), gpu.name, gpu.capability, gpu.sms);
  const Problem& problem = compiler.problem();
  const std::vector<int> inputs = inputs_beside_factors(problem);
  return {"tuning", digest({kFormat, setting, graph_kind(problem.graph, inputs), operands_kind(problem, inputs)})};
}

}  // namespace

std::int64_t size_bucket(std::int64_t size) {
  const auto power = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(size)));
  return power <= 256 ? power : round_up(size, power / 8);
}

std::optional<std::string> read_tuning_record(const Compiler& compiler, const GpuFacts& gpu) {
  const CacheKey key = key_of(compiler, gpu);
  auto& records = process_wide<Records>();
  const std::lock_guard lock(records.mutex);
  if (const auto found = records.labels.find(key.digest); found != records.labels.end()) return found->second;
  const std::optional<std::string> record = DiskCache::from_environment().read(key);
  if (!record || !record->starts_with(kFormat)) return std::nullopt;
  return records.labels[key.digest] = record->substr(kFormat.size());
}

void write_tuning_record(const Compiler& compiler, const GpuFacts& gpu, const std::string& label) {
  const CacheKey key = key_of(compiler, gpu);
  auto& records = process_wide<Records>();
  const std::lock_guard lock(records.mutex);
  records.labels[key.digest] = label;
  DiskCache::from_environment().write(key, fmt::format("{}: {}", describe(compiler, gpu), label),
                                      std::string(kFormat) + label);
}

std::string describe(const Compiler& compiler, const GpuFacts& gpu) {
  return fmt::format("{} on {}", describe(compiler.problem().product), gpu.name);
}

}  // namespace epifuse
