#include "emit/sparse_printer.h"

#include <fmt/ranges.h>

#include <numeric>

#include "ir/types.h"
#include "plan/sparse.h"

namespace epifuse {
namespace {

/// TMA is as slow over a short line as over a long one, so neighbouring rows' panels are one line, of these elements.
constexpr int kElementBytes = 8;
constexpr int kPanelElements = kPanelBytes / kElementBytes;

/// The map starts at the source's first row.
TensorMapSpec panel_map(const Plan& plan, const MetadataSource& source, int box_rows) {
  const Factor& metadata = source.weight->metadata;
  const std::int64_t rows = metadata.shape[1] - source.row.offset;
  return {.base = plan.locate(metadata.buffer, metadata.dtype, metadata.offset + source.row.offset * kPanelBytes),
          .element_bytes = kElementBytes,
          .sizes = {rows * kPanelElements, metadata.shape[0], 1},
          .byte_strides = {metadata.strides[0], metadata.strides[0]},
          .box = {box_rows * kPanelElements, 1},
          .l2_promotion_bytes = 256};
}

/// A box has its rows' part of both of a step's tiles.
TensorMapSpec tile_map(const Plan& plan, const Factor& bytes, const MetadataTiles& tiles, int box_rows) {
  const auto elements = [&](int rows) { return static_cast<int>(rows * tiles.k / 8 / kElementBytes); };
  return {.base = plan.locate(bytes.buffer, bytes.dtype, bytes.offset),
          .element_bytes = kElementBytes,
          .sizes = {elements(kMetadataTileRows), tiles.counts[0], tiles.counts[1]},
          .byte_strides = tiles.byte_strides,
          .box = {elements(box_rows), 2},
          .l2_promotion_bytes = 256};
}

/// The rows of each box of stepped metadata, or 0 if panels are read.
int stepped_rows(const GemmPlan& gemm) {
  int rows = gemm.layout->b.stepped_box_rows;
  for (const BoxCut& cut : gemm.b_boxes) rows = rows == 0 ? 0 : std::gcd(rows, cut.mn * cut.per_source);
  return rows;
}

/// The expression for source `index`'s box at `column`.
std::string box_of(SegmentScope& scope, std::size_t index, int box_rows) {
  const MetadataSource& source = scope.gemm.layout->b.by_segment[scope.index].metadata[index];
  const std::string label = fmt::format("metadata{}", index);
  const std::string field = scope.cells.field_name(label);
  const std::string row =
      fmt::format("column.valid ? int({}) : 0",
                  source.row.terms.empty() ? "0" : scope.cells.terms(label, source.row, Steps::Narrow));
  const std::optional<SteppedMetadata>& stepped = source.weight->stepped;
  const std::optional<MetadataTiles> tiles = metadata_tiles(*source.weight);
  if (stepped_rows(scope.gemm) == 0 || !stepped || !tiles) {
    return fmt::format("{{&{}, ({}) * {}, 0}}",
                       scope.parameters.map(field + "_map", panel_map(scope.plan, source, box_rows)), row,
                       kPanelElements);
  }
  const std::string map = scope.parameters.map(field + "_map", tile_map(scope.plan, stepped->bytes, *tiles, box_rows));
  return fmt::format("stepped_box<Kernel>({}, {} + ({}))", map,
                     scope.parameters.count(field + "_first", source.row.offset), row);
}

}  // namespace

void print_metadata_constants(Code& code, const GemmPlan& gemm) {
  const OperandPlan& b = gemm.layout->b;
  if (!b.is_sparse) return;
  code.line("static constexpr int kSteppedRows = {};", stepped_rows(gemm));
  if (const std::optional<MetadataTiles> tiles = metadata_tiles(*b.by_segment[0].metadata[0].weight)) {
    code.line("static constexpr int kRowSteps[4] = {{{}}}, kFourSteps[4] = {{{}}};", fmt::join(tiles->row_steps, ", "),
              fmt::join(tiles->four_steps, ", "));
  }
}

void print_metadata_boxes(Code& code, SegmentScope& scope) {
  const OperandSources& own = scope.gemm.layout->b.by_segment[scope.index];
  if (own.metadata.empty()) return;
  BoxCut cut = scope.gemm.b_boxes[scope.index];
  if (const int rows = stepped_rows(scope.gemm); rows > 0) cut = {rows, cut.mn * cut.per_source / rows};
  Code sources;
  for (std::size_t i = 0; i < own.metadata.size(); ++i) {
    const bool is_last = i + 1 == own.metadata.size();
    sources.line("{}return {};", is_last ? "" : fmt::format("if (index < {}) ", (i + 1) * cut.per_source),
                 box_of(scope, i, cut.mn));
  }
  code.line("struct Metadata {{");
  code.line("static constexpr int kBoxes = {}, kBoxMn = {};", own.metadata.size() * cut.per_source, cut.mn);
  code.line("static constexpr bool kTrimsBoxes = false;");
  code.line("EPIFUSE_DEVICE static MappedBox box(const Params& p, const Tile& tile, int stretch, int index) {{");
  if (sources.reads_field_of("row")) code.line("const Row row = locate_row(p, tile, 0);");
  code.line("const Column column = locate_column(p, tile, index % {} * kBoxMn{}, 0);", cut.per_source,
            own.is_paired ? " / 2" : "");
  code.add(sources);
  code.close();
  code.line("}};");
}

}  // namespace epifuse
