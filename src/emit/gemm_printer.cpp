#include <fmt/ranges.h>

#include <algorithm>

#include "emit/decoder_printer.h"
#include "emit/group_printer.h"
#include "emit/kernel_frame.h"
#include "emit/kernel_printers.h"
#include "emit/segment_printer.h"
#include "emit/sparse_printer.h"
#include "emit/stretch_printer.h"
#include "emit/wgmma_printer.h"
#include "ir/types.h"

namespace epifuse {
namespace {

/// The classes that a main loop is made of, each with the name that the skeleton knows it by.
std::vector<std::pair<std::string_view, DeviceClass>> seams_of(const Analysis& analysis) {
  const MainLoop& main_loop = *analysis.main_loop;
  std::vector<std::pair<std::string_view, DeviceClass>> seams = {{"Scheduler", scheduler_for(analysis.ragged())},
                                                                 {"Multiplier", main_loop.multiplier}};
  if (main_loop.skeleton.is_warp_specialised) seams.emplace_back("Producer", main_loop.producer);
  return seams;
}

std::string preamble(const Plan& plan, const GemmPlan& gemm) {
  const MainLoop& main_loop = *plan.analysis->main_loop;
  std::string text = main_loop.widest_wgmma > 0 ? wgmma_macro(plan, *gemm.layout) : "";
  text += fmt::format("#include \"{}.cuh\"\n#include \"reduce.cuh\"\n", main_loop.skeleton.name);
  for (const auto& [alias, seam] : seams_of(*plan.analysis)) text += fmt::format("#include \"{}\"\n", seam.header);
  return text;
}

void print_constants(Code& code, const Plan& plan, const GemmPlan& gemm) {
  const Analysis& analysis = *plan.analysis;
  const Config& config = plan.config;
  const GemmLayout& layout = *gemm.layout;
  const SharedLayout& shared = gemm.shared;
  code.line("using A = {};\nusing B = {};", operand_type(analysis, layout.a), operand_type(analysis, layout.b));
  code.line("using Sum = {};", layout.a.dtype == DType::Int8 ? "i32" : "float");
  code.line("static constexpr bool kAIsKMajor = {}, kBIsKMajor = {}, kBatched = {};", layout.a.is_k_major,
            layout.b.is_k_major, !layout.rows.outer.empty());
  code.line("static constexpr int kTileRows = {}, kTileColumns = {}, kWarpgroups = {}, kAtoms = {}, kCluster = {};",
            config.rows(), config.columns, config.warpgroups, config.atoms, config.cluster());
  code.line("static constexpr bool kHasTma = {}, kPingPong = {}, kSplitsK = {};", analysis.skeleton().has_tma,
            config.is_ping_pong, config.splits > 1);
  code.line("static constexpr int kClusterRows = {}, kClusterColumns = {};", config.cluster_rows,
            config.cluster_columns);
  code.line("static constexpr bool kSlotsUseTma = {}, kHasPolicyForB = {};", gemm.staging.uses_tma,
            has_policy_for_b(analysis, layout, config));
  code.line("static constexpr bool kLetsNextKernelStart = {};", !analysis.leaves_sms_free());
  code.line("static constexpr int kStepK = {}, kProducerRegisters = {}, kConsumerRegisters = {};", analysis.step_k,
            gemm.producer_registers, gemm.consumer_registers);
  if (analysis.main_loop->widest_wgmma > 0) code.line("static constexpr int kWgmmaColumns = {};", wgmma_columns(plan));
  if (analysis.main_loop->swaps()) {
    code.line("static constexpr int kTeamWarpgroups = {}, kTransposingAt = {}, kTransposingBytes = {};",
              config.team_warpgroups(), shared.transposing_at, config.transposing_bytes);
  }
  code.line("static constexpr int kStages = {}, kStageBytes = {}, kLoadedRows = {}, kABytes = {};", config.stages,
            config.stage_bytes, config.loaded_rows, config.a_bytes);
  code.line("static constexpr int kSlotsAt = {}, kSlots = {}, kSlotBytes = {}, kVectorsAt = {}, kVectorBytes = {};",
            shared.slots_at, gemm.staging.slots, gemm.staging.slot_bytes, shared.vectors_at, gemm.staging.vector_bytes);
  code.line("static constexpr int kRingBarriersAt = {}, kSlotBarriersAt = {}, kVerdictsAt = {};",
            shared.ring_barriers_at, shared.slot_barriers_at, shared.verdicts_at);
}

/// The fields that the headers read by name.
void add_schedule(Parameters& parameters, const Plan& plan, const GemmPlan& gemm) {
  const Schedule& schedule = gemm.schedule;
  parameters.count("rows", gemm.layout->rows.inner_count);
  parameters.count("steps", plan.analysis->steps);
  parameters.count("row_tiles", schedule.row_tiles);
  parameters.count("column_tiles", schedule.column_tiles);
  parameters.count("cluster_rows", schedule.cluster_rows);
  parameters.count("supertiles_of_rows", schedule.supertiles_of_rows ? 1 : 0);
  parameters.count("raster_extent", schedule.raster_extent);
  parameters.count("supertile_width", schedule.supertile_width);
  parameters.count("supertile_length", schedule.supertile_length);
  parameters.count("stripe_length", schedule.stripe_length);
  parameters.count("items", schedule.items);
  parameters.count("whole_items", schedule.whole_items);
  parameters.count("splits", plan.config.splits);
  if (has_policy_for_b(*plan.analysis, *gemm.layout, plan.config))
    parameters.count("b_streams", schedule.b_streams ? 1 : 0);
  if (plan.analysis->ragged() != Ragged::None) add_groups(parameters, plan, gemm);
  parameters.count("split_items",
                   std::max<std::int64_t>((schedule.items - schedule.whole_items) / plan.config.splits, 1));
  if (plan.config.splits > 1) {
    parameters.pointer("split_sums", "void", gemm.split_sums);
    parameters.pointer("split_counters", "u64", gemm.split_counters);
  }
}

}  // namespace

KernelLaunch print_gemm(const Plan& plan, const GemmPlan& gemm, const std::string& name) {
  KernelLaunch launch{.name = name,
                      .blocks = gemm.blocks,
                      .threads = gemm.threads,
                      .shared_bytes = gemm.shared.bytes,
                      .cluster = plan.config.cluster()};
  Parameters parameters;
  add_schedule(parameters, plan, gemm);

  Code members;
  SegmentScope first(plan, gemm, 0, parameters);
  print_rows(members, first);
  members.add("");
  print_stretches(members, first);
  if (plan.analysis->decodes()) print_decoder(members, plan, parameters);
  members.line("\nstruct Kernel::Rows {{");
  print_a_boxes(members, first);
  members.line("}};");
  const Code segments = print_segments(members, plan, gemm, parameters);

  Code body = begin_body(*plan.analysis->problem, parameters);
  Code code;
  parameters.finish(code, launch);
  code.line("\nstruct Kernel {{\nusing Params = {}_code::Params;", name);
  for (const auto& [alias, seam] : seams_of(*plan.analysis)) code.line("using {} = {}<Kernel>;", alias, seam.name);
  print_constants(code, plan, gemm);
  print_metadata_constants(code, gemm);
  code.line("\nstruct Stretches;\nstruct Rows;");
  if (plan.analysis->decodes()) code.line("struct Decoder;");
  code.add(segments);
  code.line(
      "template <class Visit>\nEPIFUSE_DEVICE static void with_segment(const Params& p, const Tile& tile, Visit "
      "visit);");
  code.line("}};\n");
  code.add(members);

  constexpr std::size_t kMostPrefetchedMaps = 8;
  for (std::size_t i = 0; i < std::min(launch.parameters.size(), kMostPrefetchedMaps); ++i) {
    if (!std::holds_alternative<TensorMapSpec>(launch.parameters[i].value)) break;
    body.line("if (threadIdx.x == 32) prefetch_map(p.{});", launch.parameters[i].name);
  }
  body.line("run_gemm<Kernel>(p);");
  assemble(launch, preamble(plan, gemm), code,
           fmt::format("__launch_bounds__({}, {}){}", gemm.threads, plan.config.blocks_per_sm,
                       launch.cluster > 1 ? fmt::format(" __cluster_dims__({}, 1, 1)", launch.cluster) : ""),
           body);
  return launch;
}

}  // namespace epifuse
