#include "emit/geometry_printer.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "ir/types.h"
#include "plan/groups.h"

namespace epifuse {
namespace {

void print_digit_fields(Code& code, const AxisLayout& axis) {
  for (const auto* digits : {&axis.outer, &axis.inner}) {
    for (const int digit : *digits) code.line("u32 digit{};", digit);
  }
}

/// `, digit, digit` for the digits of `number`.
std::string digit_values(SegmentScope& scope, const std::vector<int>& digits, const std::string& number) {
  std::string values;
  std::string rest = number;
  for (std::size_t i = digits.size(); i-- > 1;) {
    const Digit& digit = scope.segment().digits[digits[i]];
    const std::string label = fmt::format("digit{}_size", digits[i]);
    const std::string size =
        scope.parameters.count(digit.axis == Axis::Row ? label : scope.cells.field_name(label), digit.size);
    values.insert(0, fmt::format(", {} % {}", rest, size));
    rest += " / " + size;
  }
  return digits.empty() ? "" : ", " + rest + values;
}

std::string outer_count(SegmentScope& scope, const std::string& label, const BoxView& view) {
  return view.outer.terms.empty() && view.group_step == 0
             ? "1"
             : scope.parameters.count(scope.cells.field_name(label) + "_outers", view.outer_count);
}

std::string coordinate(SegmentScope& scope, const std::string& label, const Affine& position) {
  return position.terms.empty() ? "0" : fmt::format("int({})", scope.cells.terms(label, position, Steps::Narrow));
}

/// Whether the map's boxes are clipped at a group's end. Its middle dim is then one box long, and its outer dim has the
/// same stride, and so can put that dim's end anywhere.
bool clips_at_group_end(const SegmentScope& scope, MapUser user) {
  const Ragged ragged = scope.plan.analysis->ragged();
  return (ragged == Ragged::Rows && user == MapUser::Store) || (ragged == Ragged::K && user == MapUser::MainLoop);
}

/// What the tile's group adds to a source, in steps of `unit`, as an addend to print.
std::string group_addend(SegmentScope& scope, const std::string& label, const BoxView& source, std::int64_t unit) {
  if (source.group_step == 0) return "";
  return " + tile.group * " +
         scope.parameters.wide(scope.cells.field_name(label) + "_group_step", source.group_step * unit);
}

/// Prints the return of one source's box at `row` and `column`. `at` is the one of these that it follows.
void print_source(Code& code, SegmentScope& scope, const std::string& label, const OperandPlan& operand,
                  const BoxView& source, const BoxCut& cut, std::string_view at) {
  const int box_mn = cut.mn;
  const BoxDim& dim = operand.mn_dim(source);
  const std::string first = coordinate(scope, label + "_mn", dim.position);
  // Rows past the last group are zeros times zeros.
  const Ragged ragged = scope.plan.analysis->ragged();
  const std::string is_absent =
      fmt::format("!{}.valid{}", at, ragged == Ragged::Rows ? " || tile.group == p.groups" : "");
  if (&operand == &scope.gemm.layout->b ? gathers_b(*scope.plan.analysis) : gathers_a(*scope.plan.analysis)) {
    code.line("return {{nullptr, int({} ? p.table_row_bytes / 2 : {} + {}), 0}};", is_absent, first,
              scope.parameters.count(scope.cells.field_name(label) + "_offset", source.offset));
    return;
  }
  if (scope.plan.analysis->skeleton().has_tma) {
    const int step = scope.plan.analysis->box_k(operand);
    const std::string map = tensor_map(scope, MapUser::MainLoop, label, source, operand.is_k_major ? step : box_mn,
                                       operand.is_k_major ? box_mn : step);
    const bool is_clipped = clips_at_group_end(scope, MapUser::MainLoop);
    const std::string outer = is_clipped ? "tile.start" : coordinate(scope, label + "_outer", source.outer);
    if (cut.is_trimmed) {
      const int last_rows = static_cast<int>((scope.gemm.layout->rows.inner_count - 1) % box_mn) + 1;
      code.line("if (!row.valid) return {{}};");
      code.line("if (p.rows - row.inner < kBoxMn) return {{&{}, {}, {}}};",
                tensor_map(scope, MapUser::MainLoop, label + "_last", source, step, last_rows), first, outer);
    } else {
      code.line("if ({}) return {{&{}, 0, int({})}};", is_absent, map,
                is_clipped ? "p.ragged_size" : outer_count(scope, label, source));
    }
    code.line("return {{&{}, {}, int({}{})}};", map, first, outer, group_addend(scope, label, source, 1));
    return;
  }
  const Affine start = dim.position * dim.stride + source.outer * source.outer_stride + source.offset;
  const std::string base = scope.cells.address(label, source.buffer, source.dtype, {source.offset, {}}, Steps::Wide);
  const std::string stride =
      scope.parameters.wide(scope.cells.field_name(label) + "_stride", source.middle.stride * bytes_of(source.dtype));
  code.line("if ({}) return {{reinterpret_cast<const char*>({}), {}, {:d}}};", is_absent, base, stride,
            ragged != Ragged::Rows);
  const std::string to_group = ragged == Ragged::K
                                   ? " + tile.start * " + stride
                                   : group_addend(scope, label, source, source.outer_stride * bytes_of(source.dtype));
  code.line("return {{reinterpret_cast<const char*>({}){}, {}, {} - {}}};",
            scope.cells.address(label, source.buffer, source.dtype, start, Steps::Wide), to_group, stride,
            scope.parameters.count(scope.cells.field_name(label) + "_mn_count", dim.count), first);
}

/// Prints the return of box `index` of stretch `stretch`.
void print_sources(Code& code, SegmentScope& scope, char operand_name, const OperandPlan& operand,
                   const OperandSources& own, const BoxCut& cut, std::string_view at) {
  for (std::size_t stretch = 0; stretch < own.by_stretch.size(); ++stretch) {
    const bool is_last_stretch = stretch + 1 == own.by_stretch.size();
    if (!is_last_stretch) code.line("if (stretch == {}) {{", stretch);
    for (std::size_t i = 0; i < own.in_a_stretch(); ++i) {
      const bool is_last = i + 1 == own.in_a_stretch();
      if (!is_last) code.line("if (index < {}) {{", (i + 1) * cut.per_source);
      const std::string label = fmt::format("{}{}", operand_name, stretch * own.in_a_stretch() + i);
      print_source(code, scope, label, operand, own.by_stretch[stretch][i], cut, at);
      if (!is_last) code.close();
    }
    if (!is_last_stretch) code.close();
  }
}

void open_boxes(Code& code, const SegmentScope& scope, const BoxCut& cut, std::size_t sources) {
  code.line("static constexpr int kBoxes = {};", sources * cut.per_source);
  code.line("static constexpr int kBoxMn = {};", cut.mn);
  code.line("static constexpr bool kTrimsBoxes = {};", cut.is_trimmed);
  code.line("EPIFUSE_DEVICE static {} box(const Params& p, const Tile& tile, int stretch, int index) {{",
            scope.plan.analysis->skeleton().has_tma ? "MappedBox" : "PlainBox");
}

}  // namespace

SegmentScope::SegmentScope(const Plan& plan, const GemmPlan& gemm, std::size_t index, Parameters& parameters,
                           bool is_generic)
    : plan(plan),
      gemm(gemm),
      index(index),
      parameters(parameters),
      is_generic(is_generic),
      cells(plan, segment().body, parameters,
            gemm.staging.segments.size() > 1 && !is_generic ? fmt::format("segment{}_", index) : "", gemm.layout,
            index) {
  if (is_generic) cells.drop_names();
}

std::string SegmentScope::column_tile() {
  if (index == 0 && !is_generic) return "tile.column";
  return fmt::format("(tile.column - {})",
                     parameters.count(cells.field_name("start"), gemm.schedule.segment_starts[index]));
}

void print_rows(Code& code, SegmentScope& scope) {
  const AxisLayout& axis = scope.gemm.layout->rows;
  code.add("struct Row {\nbool valid;\nu32 inner;");
  print_digit_fields(code, axis);
  code.add("};\n\nEPIFUSE_DEVICE Row locate_row(const Params& p, const Tile& tile, u32 offset) {");
  code.line("const u32 position = {} + offset;", axis.is_ragged ? "tile.start" : "tile.row * Kernel::kTileRows");
  code.line("const u32 inner = smaller(position, p.rows - 1);");
  const std::string outer = digit_values(scope, axis.outer, "tile.batch");
  code.line("return {{position < {}, inner{}{}}};", axis.is_ragged ? "tile.end" : "p.rows", outer,
            digit_values(scope, axis.inner, "inner"));
  code.close();
}

void print_columns(Code& code, SegmentScope& scope) {
  const AxisLayout& axis = scope.gemm.layout->columns[scope.index];
  const auto field = [&](const char* label, std::int64_t value) {
    return scope.parameters.count(scope.cells.field_name(label), value);
  };
  // In 64 bits an inner number cannot wrap, so the compiler folds each cell's distance into its address.
  code.add("struct Column {\nbool valid;\nbool starts_window;\ni64 inner;");
  print_digit_fields(code, axis);
  code.add(
      "};\nEPIFUSE_DEVICE static Column locate_column(const Params& p, const Tile& tile, u32 offset, u32 within) {");
  // A pitch that divides the tile, such as a window's or a head's, is printed: that spares each chunk its divisions.
  const bool has_fixed_pitch = axis.pitch != 0 && scope.staging().tap_width % axis.pitch == 0;
  if (has_fixed_pitch) {
    code.line("constexpr u32 kPitch = {};", axis.pitch);
    code.line("const u32 outer = {} * (kTapWidth / kPitch) + offset / kPitch;", scope.column_tile());
    code.line("const i64 inner = offset % kPitch + within;");
  } else if (axis.pitch != 0) {
    code.line("const u32 start = {} * kTapWidth + offset;", scope.column_tile());
    code.line("const u32 outer = start / {};", field("pitch", axis.pitch));
    code.line("const i64 inner = i64(start % {}) + within;", field("pitch", axis.pitch));
  } else {
    code.line("const i64 inner = i64({} * kTapWidth) + (offset + within);", scope.column_tile());
  }
  std::vector<std::string> conditions;
  if (axis.pitch == 0) {
    // Bits 1 and 2 of a cell's column come from its lane. With those on the right, the left is a constant.
    conditions.push_back(fmt::format("int(offset + (within & ~6)) < int({} - {} * kTapWidth - (within & 6))",
                                     field("columns", axis.inner_count), scope.column_tile()));
  } else if (!has_fixed_pitch || axis.pitch != axis.inner_count) {
    conditions.push_back("u32(inner) < " + field("columns", axis.inner_count));
  }
  if (axis.pitch != 0) conditions.push_back("outer < " + field("windows", axis.outer_count));
  code.line("const bool valid = {};", fmt::join(conditions, " && "));
  const std::string outer = digit_values(scope, axis.outer, "outer");
  code.line("return {{valid, valid && inner == 0, inner{}{}}};", outer, digit_values(scope, axis.inner, "u32(inner)"));
  code.close();
}

void print_a_boxes(Code& code, SegmentScope& scope) {
  if (const Analysis& analysis = *scope.plan.analysis; analysis.main_loop->gathers_along_k) {
    code.line("static constexpr bool kGathersB = {};", gathers_b(analysis));
  } else if (gathers_a(analysis)) {
    return;
  }
  const OperandPlan& a = scope.gemm.layout->a;
  open_boxes(code, scope, scope.gemm.a_boxes, 1);
  code.line("const Row row = locate_row(p, tile, index * kBoxMn);");
  print_sources(code, scope, 'a', a, a.by_segment[0], scope.gemm.a_boxes, "row");
  code.close();
  if (!scope.gemm.a_boxes.is_trimmed) return;
  code.line("EPIFUSE_DEVICE static u32 loaded_mn(const Params& p, const Tile& tile) {{");
  code.line("return smaller(p.rows - smaller(tile.row * Kernel::kTileRows, p.rows), kBoxes * kBoxMn);");
  code.close();
}

void print_b_boxes(Code& code, SegmentScope& scope) {
  const OperandPlan& b = scope.gemm.layout->b;
  const OperandSources& own = b.by_segment[scope.index];
  const BoxCut& cut = scope.gemm.b_boxes[scope.index];
  Code sources;
  print_sources(sources, scope, 'b', b, own, cut, "column");
  open_boxes(code, scope, cut, own.in_a_stretch());
  if (sources.reads_field_of("row")) code.line("const Row row = locate_row(p, tile, 0);");
  code.line("const Column column = locate_column(p, tile, index % {} * kBoxMn{}, 0);", cut.per_source,
            own.is_paired ? " / 2" : "");
  code.add(sources);
  code.close();
}

std::string tensor_map(SegmentScope& scope, MapUser user, const std::string& label, const BoxView& view, int inner,
                       int middle) {
  const int bytes = bytes_of(view.dtype);
  const bool is_operand = user == MapUser::MainLoop;
  // A dim of size 1 still needs a legal stride.
  const auto stride = [&](std::int64_t count, std::int64_t elements) {
    return count > 1 ? elements * bytes : round_up(view.inner.count * bytes, kAlignment);
  };
  TensorMapSpec spec{
      .base = scope.plan.locate(view.buffer, view.dtype, view.offset),
      .element_bytes = bytes,
      .tf32 = is_operand && scope.plan.analysis->is_tf32,
      .sizes = {view.inner.count, view.middle.count, view.outer_count},
      .byte_strides = {stride(view.middle.count, view.middle.stride), stride(view.outer_count, view.outer_stride)},
      .box = {inner, middle},
      .swizzle_bytes = inner * bytes > kAlignment ? inner * bytes : 0,
      .l2_promotion_bytes = is_operand ? 256 : 128};
  if (clips_at_group_end(scope, user)) {
    // A store cannot have a negative coordinate, so its map starts a box early. A load's map must start in its tensor.
    const int early = user == MapUser::Store ? middle : 0;
    spec.base.byte_offset -= early * spec.byte_strides[0];
    spec.sizes = {view.inner.count, middle, view.middle.count + (early > 0 ? 1 : 0)};
    spec.byte_strides[1] = spec.byte_strides[0];
  }
  return scope.parameters.map(scope.cells.field_name(label) + "_map", spec);
}

std::string box_origin(SegmentScope& scope, MapUser user, const std::string& label, const BoxView& view) {
  const std::string x = coordinate(scope, label + "_x", view.inner.position);
  if (clips_at_group_end(scope, user)) {
    return fmt::format("clipped_to_group({}, row.inner, row.valid && column.valid ? tile.end - row.inner : 0)", x);
  }
  const std::string y = coordinate(scope, label + "_y", view.middle.position);
  const std::string z = coordinate(scope, label + "_z", view.outer);
  return fmt::format("row.valid && column.valid ? BoxOrigin{{{}, {}, {}}} : BoxOrigin{{0, 0, int({})}}", x, y, z,
                     outer_count(scope, label, view));
}

}  // namespace epifuse
