#include "emit/sparse_printer.h"

#include "ir/types.h"

namespace epifuse {
namespace {

/// TMA is as slow over a short line as over a long one, so neighbouring rows' panels are one line, of these elements.
constexpr int kElementBytes = 8;
constexpr int kPanelElements = kPanelBytes / kElementBytes;

/// The map starts at the source's first row.
TensorMapSpec metadata_map(const Plan& plan, const MetadataSource& source, int box_rows) {
  const Factor& metadata = *source.metadata;
  const std::int64_t rows = metadata.shape[1] - source.row.offset;
  return {.base = plan.locate(metadata.buffer, metadata.dtype, metadata.offset + source.row.offset * kPanelBytes),
          .element_bytes = kElementBytes,
          .sizes = {rows * kPanelElements, metadata.shape[0], 1},
          .byte_strides = {metadata.strides[0], metadata.strides[0]},
          .box = {box_rows * kPanelElements, 1},
          .l2_promotion_bytes = 256};
}

}  // namespace

void print_metadata_boxes(Code& code, SegmentScope& scope) {
  const OperandSources& own = scope.gemm.layout->b.by_segment[scope.index];
  if (own.metadata.empty()) return;
  const BoxCut& cut = scope.gemm.b_boxes[scope.index];
  Code sources;
  for (std::size_t i = 0; i < own.metadata.size(); ++i) {
    const MetadataSource& source = own.metadata[i];
    const std::string label = fmt::format("metadata{}", i);
    const std::string map =
        scope.parameters.map(scope.cells.field_name(label) + "_map", metadata_map(scope.plan, source, cut.mn));
    const std::string row = source.row.terms.empty() ? "0" : scope.cells.terms(label, source.row, Steps::Narrow);
    const std::string test =
        i + 1 < own.metadata.size() ? fmt::format("if (index < {}) ", (i + 1) * cut.per_source) : "";
    sources.line("{}return {{&{}, column.valid ? int({}) * {} : 0, 0}};", test, map, row, kPanelElements);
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
