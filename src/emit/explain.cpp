#include "emit/explain.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ir/types.h"
#include "plan/estimate.h"

namespace epifuse {
namespace {

std::string in_units(std::int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  if (bytes < (1 << 20)) return fmt::format("{:.1f} KiB", static_cast<double>(bytes) / 1024);
  return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / (1 << 20));
}

std::int64_t distinct_bytes(const Tensor& tensor) {
  std::int64_t bytes = bytes_of(tensor.dtype);
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    bytes *= tensor.strides[dim] == 0 ? std::min<std::int64_t>(tensor.shape[dim], 1) : tensor.shape[dim];
  }
  return bytes;
}

/// Of the factors that are read in place.
std::int64_t operand_bytes(const Product& product) {
  std::int64_t bytes = 0;
  for (const Factor* factor : product.factors())
    bytes += factor->buffer.kind == Buffer::Kind::Input ? distinct_bytes(*factor) : 0;
  return bytes;
}

struct Movement {
  std::int64_t bytes = 0;
  int kernels = 0;
};

/// As eager PyTorch would run it: a kernel and a tensor for each op, views free, and floats in the outputs' usual type.
Movement unfused_movement(const Problem& problem) {
  const Graph& graph = problem.written;
  const int float_bytes = std::max(2, bytes_of(problem.product.a_type()));
  Movement total;
  std::vector<std::int64_t> bytes(graph.nodes.size());
  for (std::size_t id = 0; id < bytes.size(); ++id) {
    const Node& node = graph.nodes[id];
    const int usual = is_floating(node.dtype) ? float_bytes : bytes_of(node.dtype);
    const std::int64_t whole =
        element_count(node.shape) * (node.kind == NodeKind::Cast ? bytes_of(node.target) : usual);
    switch (node.kind) {
      case NodeKind::Input:
        bytes[id] = distinct_bytes(std::get<Tensor>(problem.inputs[node.index]));
        break;
      case NodeKind::Constant:
      case NodeKind::Number:
        break;
      case NodeKind::Reshape:
      case NodeKind::Expand:
      case NodeKind::Permute:
      case NodeKind::Slice:
        bytes[id] = node.kind == NodeKind::Slice ? std::min(bytes[node.operands[0]], whole) : bytes[node.operands[0]];
        break;
      default:
        bytes[id] = whole;
        total.bytes += whole;
        ++total.kernels;
        for (const NodeId operand : std::set(node.operands.begin(), node.operands.end())) total.bytes += bytes[operand];
    }
  }
  return total;
}

std::int64_t fused_bytes(const Plan& plan) {
  const Problem& problem = *plan.analysis->problem;
  std::int64_t bytes = 2 * plan.workspace_bytes;
  if (!plan.gemms.empty()) bytes += operand_bytes(problem.product);
  for (const Node& node : problem.graph.nodes) {
    if (node.kind == NodeKind::Input) bytes += distinct_bytes(std::get<Tensor>(problem.inputs[node.index]));
  }
  for (const Tensor& output : problem.outputs) bytes += distinct_bytes(output);
  return bytes;
}

std::string describe_operand(const OperandPlan& operand, char other_dim) {
  if (!operand.repacks.empty()) return "repacked into the workspace";
  return fmt::format("{}-major", operand.is_k_major ? 'K' : other_dim);
}

std::string buffer_name(const Problem& problem, Buffer buffer) {
  if (buffer.kind == Buffer::Kind::Output) return problem.graph.outputs[buffer.index].name;
  for (const Node& node : problem.graph.nodes) {
    if (buffer.kind == Buffer::Kind::Input && node.kind == NodeKind::Input && node.index == buffer.index)
      return node.name;
  }
  return "a temporary";
}

/// How each buffer is moved.
std::set<std::string> describe_accesses(const Problem& problem, const Segment& segment, const Traffic& traffic,
                                        const Staging& staging) {
  std::set<std::string> lines;
  std::set<std::pair<bool, int>> staged;
  for (const PlacedBox& box : staging.boxes) {
    const Transfer& transfer = *box.transfer;
    for (const int lane : transfer.lanes) staged.emplace(transfer.is_store, lane);
    lines.insert(fmt::format("{} {} {}{}, at byte {} of a slot", transfer.is_store ? "stores" : "loads",
                             buffer_name(problem, transfer.view.buffer),
                             transfer.by_tma ? "by TMA" : "by coalesced writes",
                             transfer.is_transposed ? ", transposed" : "", box.offset));
  }
  for (CellId id = 0; id < std::ssize(segment.body.cells); ++id) {
    const Cell& cell = segment.body.cells[id];
    if (cell.kind != CellKind::Load || staged.contains({false, id})) continue;
    const auto [rows, columns] = traffic.variation[id];
    const bool is_vector = columns && !rows && staging.vectors.size() == traffic.vectors.size();
    lines.insert(fmt::format("loads {} {}", buffer_name(problem, cell.buffer),
                             is_vector ? "once a tile, into shared memory"
                             : columns ? "by plain reads"
                                       : "into registers"));
  }
  for (int index = 0; index < std::ssize(segment.body.stores); ++index) {
    if (staged.contains({true, index})) continue;
    lines.insert(fmt::format("stores {} by plain writes", buffer_name(problem, segment.body.stores[index].buffer)));
  }
  if (!segment.partials.empty()) lines.insert(fmt::format("reduces {} value(s) to partials", segment.partials.size()));
  return lines;
}

std::string describe_gemm(const Plan& plan, const GemmPlan& gemm) {
  const Config& config = plan.config;
  const GemmLayout& layout = *gemm.layout;
  const SharedLayout& shared = gemm.shared;
  std::string text =
      fmt::format("  operands       A {}, B {}\n", describe_operand(layout.a, 'M'), describe_operand(layout.b, 'N'));
  text += fmt::format("  tiles          {} x {} x {} of {} x {}, on {} blocks of {} threads\n", layout.rows.outer_count,
                      gemm.schedule.row_tiles, gemm.schedule.column_tiles, config.rows(), config.columns, gemm.blocks,
                      gemm.threads);
  text += fmt::format("  shared memory  {}: {} stages of {}, {} warps x {} slots of {}, {} of vectors\n",
                      in_units(shared.bytes), config.stages, in_units(config.stage_bytes), config.warps(),
                      gemm.staging.slots, in_units(gemm.staging.slot_bytes),
                      in_units(std::int64_t{config.warpgroups} * gemm.staging.vector_bytes));
  for (std::size_t i = 0; i < gemm.staging.segments.size(); ++i) {
    const Segment& segment = layout.lowered->segments[i];
    const AxisLayout& columns = layout.columns[i];
    text += fmt::format("  epilogue       {} columns x {} tap(s){}, in chunks of {}, about {} instructions each\n",
                        columns.outer_count * columns.inner_count, segment.taps.size(),
                        segment.window_digit < 0 ? "" : fmt::format(", groups of {}", columns.inner_count),
                        gemm.staging.segments[i].chunk_columns, layout.traffic[i].cost);
    for (const std::string& line :
         describe_accesses(*plan.analysis->problem, segment, layout.traffic[i], gemm.staging.segments[i])) {
      text += fmt::format("                   {}\n", line);
    }
  }
  return text;
}

}  // namespace

std::string explain_plan(const Plan& plan) {
  const Analysis& analysis = *plan.analysis;
  std::string text =
      fmt::format("{} on {} ({})\n", describe(analysis.problem->product), analysis.gpu.name, analysis.gpu.arch());
  for (const GemmPlan& gemm : plan.gemms) {
    text += fmt::format("  kernel         {} {}\n", analysis.skeleton().name, label_of(analysis, plan.config));
    text += describe_gemm(plan, gemm);
  }
  for (std::size_t i = 0; i < analysis.problem->outputs.size(); ++i) {
    const Tensor& output = analysis.problem->outputs[i];
    text += fmt::format("  output         {}: {}\n", analysis.problem->graph.outputs[i].name,
                        describe(output.dtype, output.shape));
  }
  const Estimate estimate = estimate_plan(plan);
  const Movement unfused = unfused_movement(*analysis.problem);
  const auto outputs = static_cast<int>(analysis.problem->outputs.size());
  text += fmt::format("  workspace      {}\n", in_units(plan.workspace_bytes));
  text += fmt::format("  bytes moved    {} in {} kernel(s); unfused, {} in {}\n", in_units(fused_bytes(plan)),
                      estimate.kernels, in_units(unfused.bytes), unfused.kernels);
  text += fmt::format("  buffers saved  {}\n", std::max(0, unfused.kernels - outputs));
  text += fmt::format("  predicted      {:.1f} us at an H100's rates; the bare product, {:.1f} us\n",
                      estimate.microseconds, estimate.product_microseconds);
  return text;
}

}  // namespace epifuse
