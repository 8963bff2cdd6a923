#include "emit/partial_printer.h"

namespace epifuse {
namespace {

std::string_view column_condition(const Partial& partial) {
  return partial.per_window ? "column.starts_window" : "column.valid";
}

}  // namespace

std::string PartialPrinter::reducer(std::size_t partial) const {
  if (partials_[partial].reduction == Reduction::SumExp) return "PartialSumExp";
  return reducer_type(partials_[partial].reduction, scope_.segment().body.cells[partials_[partial].value].dtype);
}

std::string PartialPrinter::address(std::size_t index) {
  const Partial& partial = partials_[index];
  const Temporary& slot = scope_.plan.analysis->temporaries[partial.buffer.index];
  const SlotNumbering& numbering = scope_.plan.numberings.at(&partial);
  const std::string label = fmt::format("partial{}", index);
  const Affine at = (numbering.digits + numbering.first) * slot.elements + partial.result;
  std::string address = scope_.cells.address(label, partial.buffer, slot.dtype, at, Steps::WideOrOne);
  if (partial.over_rows) {
    address += fmt::format(
        " + (tile.row * {} + place.warp_in_tile()) * {}", scope_.plan.config.warpgroups_in_tile() * kWarpgroupWarps,
        scope_.parameters.wide(scope_.cells.field_name(label) + "_down", numbering.row_step * slot.elements));
  }
  if (partial.over_columns) {
    address += fmt::format(" + {} * {}", scope_.column_tile(),
                           scope_.parameters.wide(scope_.cells.field_name(label) + "_across", slot.elements));
  }
  return address;
}

void PartialPrinter::begin_tile(Code& code) const {
  for (std::size_t i = 0; i < partials_.size(); ++i) {
    if (partials_[i].over_columns) code.line("{} partial{}[kAtoms][2];", reducer(i), i);
  }
}

void PartialPrinter::begin_span(Code& code) const {
  for (std::size_t i = 0; i < partials_.size(); ++i) {
    if (!partials_[i].over_columns) code.line("{} partial{}[kSpan / 16][4];", reducer(i), i);
  }
}

void PartialPrinter::begin_fragment(Code& code) const {
  for (std::size_t i = 0; i < partials_.size(); ++i) {
    code.line("Fragment<{}> addends{};",
              cuda_type(accumulator_type(scope_.segment().body.cells[partials_[i].value].dtype)), i);
  }
}

void PartialPrinter::take_cell(Code& code, std::size_t index, const std::string& value) const {
  const std::string_view condition = partials_[index].over_columns ? column_condition(partials_[index]) : "row.valid";
  code.line("addends{}.at[i] = {} ? {} : {}::identity();", index, condition, value, reducer(index));
}

void PartialPrinter::end_fragment(Code& code) const {
  for (std::size_t i = 0; i < partials_.size(); ++i) {
    if (partials_[i].over_columns) {
      code.line("add_along_rows(partial{0}[atom], addends{0});", i);
    } else {
      code.line("add_down_columns(partial{0}[(left - span + step) / 16], addends{0});", i);
    }
  }
}

void PartialPrinter::end_span(Code& code) {
  for (std::size_t i = 0; i < partials_.size(); ++i) {
    if (partials_[i].over_columns) continue;
    code.open_loop("step", "kSpan", "16");
    code.line("const auto total = column_result(partial{}[step / 16], place.lane);", i);
    code.line(
        "const Column column = locate_column(p, tile, span, step + fragment_column(place.lane, place.lane / 8));");
    code.line("if ({} && (place.lane & 4) == 0) *({}) = total;", column_condition(partials_[i]), address(i));
    code.close();
  }
}

void PartialPrinter::end_tile(Code& code) {
  for (std::size_t i = 0; i < partials_.size(); ++i) {
    if (!partials_[i].over_columns) continue;
    code.open_loop("own", "2 * kAtoms");
    code.line("const Row row = locate_row(p, tile, place.first_row(own / 2) + fragment_row(place.lane, own % 2));");
    if (partials_[i].over_rows) {
      code.line("if (!row.valid) partial{}[own / 2][own % 2] = {}();", i, reducer(i));
      code.close();
      code.line("if (const auto total = warp_result(partial{}); place.lane == 0) *({}) = total;", i, address(i));
    } else {
      code.line("const auto total = row_result(partial{}[own / 2][own % 2]);", i);
      code.line("if (row.valid && place.lane % 4 == 0) *({}) = total;", address(i));
      code.close();
    }
  }
}

}  // namespace epifuse
