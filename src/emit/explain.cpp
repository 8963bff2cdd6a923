#include "emit/explain.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "ir/types.h"
#include "plan/estimate.h"
#include "plan/groups.h"
#include "plan/plan.h"

namespace epifuse {
namespace {

using Json = nlohmann::ordered_json;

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
  if (operand.is_sparse) return "2:4 sparse, on the sparse tensor cores";
  if (!operand.repacks.empty()) return "copied to the workspace";
  return fmt::format("contiguous along {}", operand.is_k_major ? 'K' : other_dim);
}

std::string describe_b(const Analysis& analysis, const GemmLayout& layout) {
  if (!analysis.decodes()) {
    const auto is_computed = [](const Factor* factor) { return factor->node.has_value(); };
    const bool is_swept = std::ranges::any_of(analysis.problem->product.factors(), is_computed);
    return is_swept && layout.b.repacks.empty() && !analysis.main_loop->gathers_rows ? "computed into the workspace"
                                                                                     : describe_operand(layout.b, 'N');
  }
  const std::optional<Recipe>& recipe = analysis.recipe;
  const char* const how = !recipe                                   ? "weight by weight"
                          : recipe->source == Recipe::Source::Table ? "by a table of 16"
                          : recipe->is_packed                       ? "in pairs"
                                                                    : "in pairs, through float32";
  return fmt::format("decoded in registers from {} bits, {}", analysis.decodings[0].bits_per_weight(), how);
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
    lines.insert(
        fmt::format("{} {} {}{}", transfer.is_store ? "stores" : "loads", buffer_name(problem, transfer.view.buffer),
                    transfer.by_tma ? "by TMA" : "by coalesced writes", transfer.is_transposed ? ", transposed" : ""));
  }
  for (CellId id = 0; id < std::ssize(segment.body.cells); ++id) {
    const Cell& cell = segment.body.cells[id];
    if (cell.kind != CellKind::Load || staged.contains({false, id})) continue;
    const auto [rows, columns] = traffic.variation[id];
    const bool is_vector =
        columns && (!rows || traffic.is_by_group(id)) && staging.vectors.size() == traffic.vectors.size();
    lines.insert(fmt::format("loads {} {}", buffer_name(problem, cell.buffer),
                             is_vector ? "once a tile, into shared memory"
                             : columns ? "by plain reads"
                                       : "into registers"));
  }
  for (int index = 0; index < std::ssize(segment.body.stores); ++index) {
    if (staged.contains({true, index})) continue;
    lines.insert(fmt::format("stores {} by plain writes", buffer_name(problem, segment.body.stores[index].buffer)));
  }
  if (!segment.partials.empty())
    lines.insert(
        fmt::format("reduces {} value(s) within each tile, for a later kernel to finish", segment.partials.size()));
  return lines;
}

Json gemm_facts(const Plan& plan, const GemmPlan& gemm) {
  const Analysis& analysis = *plan.analysis;
  const Config& config = plan.config;
  const GemmLayout& layout = *gemm.layout;
  Json epilogues = Json::array();
  for (std::size_t i = 0; i < gemm.staging.segments.size(); ++i) {
    const Segment& segment = layout.lowered->segments[i];
    const AxisLayout& columns = layout.columns[i];
    epilogues.push_back(
        {{"columns", columns.outer_count * columns.inner_count},
         {"product_columns_each", segment.taps.size()},
         {"reduced_group", segment.window_digit < 0 ? Json() : Json(columns.inner_count)},
         {"instructions", layout.traffic[i].cost},
         {"accesses", describe_accesses(*analysis.problem, segment, layout.traffic[i], gemm.staging.segments[i])}});
  }
  return {{"backend", analysis.skeleton().name},
          {"configuration", label_of(analysis, config)},
          {"a", gathers_a(analysis) ? "gathered by the main loop" : describe_operand(layout.a, 'M')},
          {"b", gathers_b(analysis) ? "gathered by the main loop" : describe_b(analysis, layout)},
          {"tile", {config.rows(), config.columns}},
          {"tiles", {layout.rows.outer_count, gemm.schedule.row_tiles, gemm.schedule.column_tiles}},
          {"blocks", gemm.blocks},
          {"threads", gemm.threads},
          {"shared_bytes", gemm.shared.bytes},
          {"stages", config.stages},
          {"stage_bytes", config.stage_bytes},
          {"epilogues", epilogues}};
}

Json plan_facts(const Plan& plan) {
  const Problem& problem = *plan.analysis->problem;
  Json gemms = Json::array();
  for (const GemmPlan& gemm : plan.gemms) gemms.push_back(gemm_facts(plan, gemm));
  Json outputs = Json::array();
  for (std::size_t i = 0; i < problem.outputs.size(); ++i) {
    const Tensor& output = problem.outputs[i];
    outputs.push_back(
        {{"name", problem.graph.outputs[i].name}, {"dtype", name_of(output.dtype)}, {"shape", output.shape}});
  }
  const Estimate estimate = estimate_plan(plan);
  const Movement unfused = unfused_movement(problem);
  return {{"product", describe(problem.product)},
          {"gpu", plan.analysis->gpu.name},
          {"arch", plan.analysis->gpu.arch()},
          {"gemms", gemms},
          {"outputs", outputs},
          {"workspace_bytes", plan.workspace_bytes},
          {"bytes_moved", fused_bytes(plan)},
          {"kernels", estimate.kernels},
          {"unfused_bytes_moved", unfused.bytes},
          {"unfused_kernels", unfused.kernels},
          {"buffers_saved", std::max(0, unfused.kernels - static_cast<int>(outputs.size()))},
          {"predicted_us", estimate.microseconds},
          {"bare_product_us", estimate.product_microseconds}};
}

/// A string without its quotes, or a number.
std::string plain(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

/// A line under `label`, with `values` in the holes of `pattern`.
template <class... Values>
std::string row(std::string_view label, std::string_view pattern, const Values&... values) {
  return fmt::format("  {:15}{}\n", label, fmt::format(fmt::runtime(pattern), plain(values)...));
}

std::string gemm_text(const Json& gemm) {
  const Json& tiles = gemm["tiles"];
  std::string text = row("kernel", "{} {}", gemm["backend"], gemm["configuration"]);
  text += row("operands", "A {}, B {}", gemm["a"], gemm["b"]);
  text += row("tiles", "{}{} down by {} across, each {} x {}, on {} blocks of {} threads",
              tiles[0] == 1 ? "" : plain(tiles[0]) + " batches of ", tiles[1], tiles[2], gemm["tile"][0],
              gemm["tile"][1], gemm["blocks"], gemm["threads"]);
  text += row("shared memory", "{} a block, with {} stages of {}", in_units(gemm["shared_bytes"]), gemm["stages"],
              in_units(gemm["stage_bytes"]));
  for (const Json& epilogue : gemm["epilogues"]) {
    const Json& sources = epilogue["product_columns_each"];
    const Json& group = epilogue["reduced_group"];
    text += row("epilogue", "{} columns{}{}, about {} instructions an element", epilogue["columns"],
                sources == 1 ? "" : ", each from " + plain(sources) + " of the product's",
                group.is_null() ? "" : ", reduced in groups of " + plain(group), epilogue["instructions"]);
    for (const Json& access : epilogue["accesses"]) text += row("", "  {}", access);
  }
  return text;
}

std::string plan_text(const Json& facts) {
  std::string text = fmt::format("{} on {} ({})\n", plain(facts["product"]), plain(facts["gpu"]), plain(facts["arch"]));
  for (const Json& gemm : facts["gemms"]) text += gemm_text(gemm);
  for (const Json& output : facts["outputs"]) {
    text += row("output", "{}: {}[{}]", output["name"], output["dtype"],
                fmt::to_string(fmt::join(output["shape"].get<Shape>(), ", ")));
  }
  const auto time = [&](const char* key) { return fmt::format("{:.1f} us", facts[key].get<double>()); };
  text += row("workspace", "{}", in_units(facts["workspace_bytes"]));
  text += row("bytes moved", "{} in {} kernel(s); unfused, {} in {}", in_units(facts["bytes_moved"]), facts["kernels"],
              in_units(facts["unfused_bytes_moved"]), facts["unfused_kernels"]);
  text += row("buffers saved", "{}", facts["buffers_saved"]);
  return text +
         row("predicted", "{} at an H100's rates; the bare product, {}", time("predicted_us"), time("bare_product_us"));
}

}  // namespace

std::string explain_plan(const Plan& plan, ExplainFormat format) {
  const Json facts = plan_facts(plan);
  return format == ExplainFormat::Json ? facts.dump(2) + "\n" : plan_text(facts);
}

}  // namespace epifuse
