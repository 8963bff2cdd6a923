#include "emit/segment_printer.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "emit/decoder_printer.h"
#include "emit/epilogue_printer.h"
#include "emit/sparse_printer.h"
#include "emit/stretch_printer.h"

namespace epifuse {
namespace {

Code members_of(SegmentScope scope) {
  const Staging& staging = scope.staging();
  Code code;
  code.line("static constexpr int kTapWidth = {}, kSpan = {}, kChunk = {}, kReadAhead = {};\n", staging.tap_width,
            staging.span_columns, staging.chunk_columns, staging.read_ahead);
  print_columns(code, scope);
  code.add("");
  print_b_boxes(code, scope);
  print_metadata_boxes(code, scope);
  if (scope.plan.analysis->decodes()) print_features(code, scope);
  print_scalings(code, scope);
  code.add("");
  print_epilogue(code, scope);
  return code;
}

/// Segments with the same generic code, and the parameters of each.
struct Kind {
  std::vector<std::size_t> segments;
  Code members;
  std::vector<Parameters> parameters;
};

std::vector<Kind> kinds_of_segments(const Plan& plan, const GemmPlan& gemm) {
  if (gemm.staging.segments.size() == 1) return {{.segments = {0}}};
  std::vector<Kind> kinds;
  for (std::size_t i = 0; i < gemm.staging.segments.size(); ++i) {
    Parameters own("segment_params(p, tile)");
    const Code members = members_of({plan, gemm, i, own, true});
    auto kind = std::ranges::find_if(
        kinds, [&](const Kind& other) { return other.members == members && other.parameters[0].has_fields_of(own); });
    if (kind == kinds.end()) kind = kinds.insert(kind, {.members = members});
    kind->segments.push_back(i);
    kind->parameters.push_back(std::move(own));
  }
  return kinds;
}

std::string start_of(const GemmPlan& gemm, std::size_t segment, Parameters& parameters) {
  return parameters.count(fmt::format("segment{}_start", segment), gemm.schedule.segment_starts[segment]);
}

void print_class(Code& code, const Plan& plan, const GemmPlan& gemm, const Kind& kind, Parameters& parameters) {
  const std::size_t first = kind.segments[0];
  code.line("\nstruct Kernel::Segment{} {{", first);
  if (kind.segments.size() == 1) {
    code.add(members_of({plan, gemm, first, parameters}));
  } else {
    parameters.array(fmt::format("like_segment{}", first), fmt::format("LikeSegment{}", first), kind.parameters);
    std::vector<std::string> passed;
    for (std::size_t i = 1; i < kind.segments.size(); ++i)
      passed.push_back(fmt::format("int(tile.column >= {})", start_of(gemm, kind.segments[i], parameters)));
    code.line("// It serves segments {}.", fmt::join(kind.segments, " and "));
    code.line("EPIFUSE_DEVICE static const Params::LikeSegment{}& segment_params(const Params& p, const Tile& tile) {{",
              first);
    code.line("return p.like_segment{}[{}];", first, fmt::join(passed, " + "));
    code.close();
    code.add(kind.members);
  }
  code.line("}};");
}

/// The last segment also has the tiles past the edge.
std::string is_of_kind(const GemmPlan& gemm, const Kind& kind, Parameters& parameters) {
  std::vector<std::string> ranges;
  for (const std::size_t segment : kind.segments) {
    std::vector<std::string> bounds;
    if (segment != kind.segments[0]) bounds.push_back("tile.column >= " + start_of(gemm, segment, parameters));
    if (segment + 1 < gemm.staging.segments.size())
      bounds.push_back("tile.column < " + start_of(gemm, segment + 1, parameters));
    ranges.push_back(fmt::format("({})", fmt::join(bounds, " && ")));
  }
  return fmt::format("{}", fmt::join(ranges, " || "));
}

}  // namespace

Code print_segments(Code& code, const Plan& plan, const GemmPlan& gemm, Parameters& parameters) {
  const std::vector<Kind> kinds = kinds_of_segments(plan, gemm);
  Code declarations;
  for (const Kind& kind : kinds) {
    declarations.line("struct Segment{};", kind.segments[0]);
    print_class(code, plan, gemm, kind, parameters);
  }
  code.line("\ntemplate <class Visit>");
  code.line("EPIFUSE_DEVICE void Kernel::with_segment(const Params& p, const Tile& tile, Visit visit) {{");
  // Kinds come in the order of their first segments, so all earlier tiles have been taken.
  for (std::size_t i = 0; i + 1 < kinds.size(); ++i)
    code.line("if ({}) return visit(Segment{}{{}});", is_of_kind(gemm, kinds[i], parameters), kinds[i].segments[0]);
  code.line("visit(Segment{}{{}});", kinds.back().segments[0]);
  code.close();
  return declarations;
}

}  // namespace epifuse
