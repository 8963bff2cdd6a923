#include "emit/stretch_printer.h"

#include <algorithm>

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

}  // namespace

void print_stretches(Code& code, const Analysis& analysis, Parameters& parameters) {
  const Product& product = analysis.problem->product;
  code.line("struct Kernel::Stretches {{");
  code.line("static constexpr int kCount = {}, kSubtotals = {}, kScaledSubtotals = {};", product.stretches.size(),
            product.subtotals.size(), scaled_subtotals(product));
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
  const std::ptrdiff_t count = scaled_subtotals(scope.plan.analysis->problem->product);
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
