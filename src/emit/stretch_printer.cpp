#include "emit/stretch_printer.h"

#include <algorithm>
#include <bit>

#include "ir/types.h"
#include "plan/block_scales.h"

namespace epifuse {
namespace {

/// The body of a function that gives `values[index]`. A chain of tests keeps the parameters out of local memory.
void print_choice(Code& code, std::string_view index, const std::vector<std::string>& values) {
  for (std::size_t i = 0; i + 1 < values.size(); ++i) code.line("if ({} == {}) return {};", index, i, values[i]);
  code.line("return {};", values.back());
  code.close();
}

void print_subtotal(Code& code, SegmentScope& scope, const std::vector<TapScaling>& taps) {
  std::vector<CellId> scales;
  for (const TapScaling& tap : taps) {
    if (tap.scale) scales.push_back(*tap.scale);
  }
  Code cell;
  const std::vector<std::string> values = scope.cells.print(cell, scales);
  auto value = values.begin();
  for (std::size_t tap = 0; tap < taps.size(); ++tap) {
    const std::string sum = fmt::format("sums[atom][({} * kTapWidth + step) / 2 + i]", tap);
    if (!taps[tap].is_kept) cell.line("{} = 0;", sum);
    if (taps[tap].scale) cell.line("{0} = mul({0}, {1});", sum, *value++);
  }
  code.open_loop("atom", "kAtoms");
  code.open_loop("step", "kTapWidth", "16");
  code.open_loop("i", "kFragmentCells");
  if (cell.reads_field_of("row")) {
    code.line("const Row row = locate_row(p, tile, place.first_row(atom) + fragment_row(place.lane, own_row(i)));");
  }
  if (cell.reads_field_of("column")) {
    code.line("const Column column = locate_column(p, tile, step, fragment_column(place.lane, own_column(i)));");
  }
  code.add(cell);
  for (int loop = 0; loop < 3; ++loop) code.close();
}

std::ptrdiff_t scaled_subtotals(const Product& product) {
  return std::ranges::count_if(product.subtotals, &Subtotal::is_scaled);
}

/// The ScaleLine of number `line` of an operand's `lines` rows or columns. `at` is the Row or the Column that it is at.
std::string scale_line(SegmentScope& scope, const std::string& label, const std::optional<Factor>& scales,
                       const Affine& line, std::int64_t lines, std::string_view at) {
  if (!scales || element_count(scales->shape) == 0) return "ScaleLine{}";
  Parameters& parameters = scope.parameters;
  const auto field = [&](std::string_view part) { return fmt::format("{}_{}", scope.cells.field_name(label), part); };
  const int shift = std::countr_zero(static_cast<unsigned>(lines_per_scale(scales->shape, lines)));
  std::string first = fmt::format(
      "{} + (u32({} + {}) >> {}) * {}",
      scope.cells.address(label, scales->buffer, scales->dtype, {scales->offset}, Steps::Wide),
      parameters.count(field("first"), line.offset), scope.cells.terms(label, line, Steps::Narrow),
      parameters.count(field("shift"), shift), parameters.wide(field("pitch"), scales->strides.rbegin()[1]));
  if (scales->shape.size() > 2) first += " + tile.group * " + parameters.wide(field("group_step"), scales->strides[0]);
  // Rows past the last group stay zero, whatever their scales hold.
  const bool is_ragged = scope.plan.analysis->ragged() == Ragged::Rows;
  return fmt::format("{{{}, {}, {}.valid{}}}", first, parameters.wide(field("stride"), scales->strides.back()), at,
                     is_ragged ? " && tile.group < p.groups" : "");
}

void print_row_scales(Code& code, SegmentScope& scope) {
  const Product& product = scope.plan.analysis->problem->product;
  code.line("static constexpr int kRunColumns = {};", columns_in_a_run(*scope.plan.analysis, scope.plan.config));
  code.line(
      "EPIFUSE_DEVICE static ScaleLine row_scales(const Params& p, const Tile& tile, int stretch, u32 offset) {{");
  code.line("const Row row = locate_row(p, tile, offset);");
  std::vector<std::string> lines;
  for (const Stretch& stretch : product.stretches) {
    if (!stretch.scales) continue;
    lines.push_back(scale_line(scope, fmt::format("a{}_scales", lines.size()), stretch.scales->a,
                               scope.gemm.layout->lowered->row, product.m(), "row"));
  }
  print_choice(code, "stretch", lines);
}

void print_column_scales(Code& code, SegmentScope& scope) {
  const Product& product = scope.plan.analysis->problem->product;
  code.line(
      "\nEPIFUSE_DEVICE static ScaleLine column_scales(const Params& p, const Tile& tile, int stretch, u32 offset) {{");
  code.line("const u32 tap = offset / kTapWidth;");
  code.line("Column column = locate_column(p, tile, offset % kTapWidth & ~15, offset & 15);");
  const std::vector<Affine>& taps = scope.segment().taps;
  code.line("column.valid = column.valid && tap < {};", taps.size());
  std::vector<std::string> lines;
  for (const Stretch& stretch : product.stretches) {
    for (std::size_t tap = 0; stretch.scales && tap < taps.size(); ++tap) {
      const int block = product.block_at(taps[tap].offset);
      lines.push_back(scale_line(scope, fmt::format("b{}_scales", lines.size()), stretch.scales->b[block],
                                 taps[tap] + -product.block_starts[block], product.block_width(block), "column"));
    }
  }
  print_choice(code, fmt::format("stretch * {} + tap", taps.size()), lines);
}

}  // namespace

void print_stretches(Code& code, SegmentScope& scope) {
  const Analysis& analysis = *scope.plan.analysis;
  Parameters& parameters = scope.parameters;
  const Product& product = analysis.problem->product;
  code.line("struct Kernel::Stretches {{");
  code.line("static constexpr int kCount = {}, kSubtotals = {}, kScaledSubtotals = {};", product.stretches.size(),
            product.subtotals.size(), scaled_subtotals(product));
  code.line("static constexpr bool kScalesBlocks = {};", product.has_block_scales());
  if (product.has_block_scales()) print_row_scales(code, scope);
  if (!analysis.skeleton().has_tma) {
    std::vector<std::string> depths;
    depths.reserve(product.stretches.size());
    for (const Stretch& stretch : product.stretches) {
      depths.push_back(parameters.count(fmt::format("k{}", depths.size()), multiplied_k(stretch.k())));
    }
    code.line("EPIFUSE_DEVICE static u32 k(const Params& p, const Tile& tile, int stretch) {{");
    if (product.ragged == Ragged::K) depths = {"tile.end - tile.start"};
    print_choice(code, "stretch", depths);
  }
  if (product.stretches.size() > 1) {
    std::vector<std::string> starts = {"0"};
    for (const std::int64_t end : analysis.stretch_ends) {
      starts.push_back(parameters.count(fmt::format("stretch{}_first_step", starts.size()), end));
    }
    code.line("EPIFUSE_DEVICE static u32 first_step(const Params& p, int stretch) {{");
    print_choice(code, "stretch", starts);
  }
  if (scaled_subtotals(product) > 0) {
    std::vector<std::string> firsts = {"0"};
    for (const Subtotal& subtotal : product.subtotals) firsts.push_back(std::to_string(subtotal.end));
    code.line("EPIFUSE_DEVICE static int first_of(int subtotal) {{");
    print_choice(code, "subtotal", firsts);
  }
  code.line("}};");
}

void print_scalings(Code& code, SegmentScope& scope) {
  const Product& product = scope.plan.analysis->problem->product;
  if (product.has_block_scales()) print_column_scales(code, scope);
  const std::ptrdiff_t count = scaled_subtotals(product);
  if (count == 0) return;
  code.line(
      "\nEPIFUSE_DEVICE static void scale(const Params& p, const Tile& tile, Place<Kernel> place, int subtotal, "
      "Sums<Kernel>& sums) {{");
  for (std::ptrdiff_t subtotal = 0; subtotal < count; ++subtotal) {
    code.line("if (subtotal == {}) {{", subtotal);
    print_subtotal(code, scope, scope.segment().scalings[subtotal]);
    code.close();
  }
  code.close();
}

}  // namespace epifuse
