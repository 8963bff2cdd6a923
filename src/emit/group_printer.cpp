#include "emit/group_printer.h"

#include <algorithm>

#include "emit/kernel_frame.h"
#include "emit/kernel_printers.h"
#include "ir/types.h"
#include "plan/groups.h"

namespace epifuse {
namespace {

constexpr int kTileListThreads = 256;

void add_ends(Parameters& parameters, const Plan& plan) {
  const Product& product = plan.analysis->problem->product;
  parameters.pointer("ends", "i32", plan.locate(product.ends.buffer, DType::Int32, product.ends.offset));
  parameters.wide("ends_stride", product.ends.strides[0]);
  parameters.count("ragged_size", product.ragged == Ragged::Rows ? product.m() : product.k());
}

void add_tile_list(Parameters& parameters, const GemmPlan& gemm) {
  parameters.pointer("item_count", "u32", gemm.item_count);
  parameters.pointer("bands", "Band", gemm.bands);
  parameters.count("column_tiles", gemm.schedule.column_tiles);
}

void add_table(Parameters& parameters, const Plan& plan, const GatheredRows& gathered) {
  const auto& [table, indices, least, is_b] = gathered;
  parameters.pointer("table", "char", plan.locate(table.buffer, table.dtype, table.offset));
  parameters.count("table_rows", table.shape[0]);
  parameters.count("table_row_bytes", table.shape[1] * bytes_of(table.dtype));
  parameters.count("table_pitch", table.strides[0] * bytes_of(table.dtype));
  parameters.pointer("indices", cuda_type(indices.dtype), plan.locate(indices.buffer, indices.dtype, indices.offset));
  parameters.wide("indices_stride", indices.strides[0]);
  parameters.wide("least_index", least);
}

}  // namespace

void add_groups(Parameters& parameters, const Plan& plan, const GemmPlan& gemm) {
  const Product& product = plan.analysis->problem->product;
  parameters.count("groups", product.groups());
  if (product.gathered && plan.analysis->main_loop->gathers_rows) add_table(parameters, plan, *product.gathered);
  if (gemm.layout->rows.is_ragged) {
    add_tile_list(parameters, gemm);
  } else {
    add_ends(parameters, plan);
  }
}

bool print_pick_check(Code& code, SegmentScope& scope) {
  std::vector<CellId> picks;
  for (const PlacedVector& vector : scope.staging().vectors) {
    if (!scope.traffic().is_by_group(vector.cell)) continue;
    for (const CellId variable : CellPrinter::variables(scope.segment().body.cells[vector.cell].address)) {
      if (scope.traffic().variation[variable].rows && std::ranges::count(picks, variable) == 0)
        picks.push_back(variable);
    }
  }
  if (picks.empty()) return false;
  code.line("bool differs = false;");
  for (const CellId pick : picks) {
    code.line("{{\nconst auto pick_of = [&](const Row& row) {{");
    const std::string value = scope.cells.print(code, {pick})[0];
    code.line("return {};\n}};", value);
    code.open_loop("atom", "kAtoms");
    code.line("const Row own = locate_row(p, tile, place.first_row(atom) + place.lane % 16);");
    code.line("differs |= own.valid & (pick_of(own) != pick_of(row));");
    code.close();
    code.close();
  }
  code.line("const bool picks_alike = vote(differs) == 0;");
  return true;
}

KernelLaunch print_tile_list(const Plan& plan, const GemmPlan& gemm, const std::string& name) {
  KernelLaunch launch{.name = name, .blocks = 1, .threads = kTileListThreads};
  Parameters parameters;
  parameters.count("groups", plan.analysis->problem->product.groups());
  add_tile_list(parameters, gemm);
  add_ends(parameters, plan);
  parameters.count("supertile_width", gemm.schedule.supertile_width);
  parameters.count("height", plan.config.loaded_rows);
  parameters.count("fewest_bands", runs_empty_tiles(*gemm.layout) ? gemm.schedule.most_row_tiles : 0);
  parameters.count("most_bands", gemm.schedule.most_row_tiles);
  Code code;
  code.line("list_tiles(p);");
  assemble_jobs(launch, *plan.analysis, parameters, "groups.cuh", code);
  return launch;
}

}  // namespace epifuse
