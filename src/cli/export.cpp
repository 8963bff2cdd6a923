// `epifuse export`.
#include "export/export.h"

#include <fmt/format.h>

#include <charconv>
#include <filesystem>

#include "cli/commands.h"
#include "cli/input_error.h"
#include "cli/output_file.h"
#include "lang/parser.h"
#include "runtime/choice.h"

namespace epifuse::cli {
namespace {

/// Nothing if one of them is no integer.
std::optional<std::vector<int>> parse_integers(std::string_view text, char separator) {
  std::vector<int> values;
  for (const char *at = text.data(), *const end = at + text.size(); at != end;) {
    if (!values.empty() && *at++ != separator) return std::nullopt;
    const std::from_chars_result parsed = std::from_chars(at, end, values.emplace_back());
    if (parsed.ec != std::errc()) return std::nullopt;
    at = parsed.ptr;
  }
  return values;
}

aot::RowRange parse_range(const std::string& text) {
  const std::vector<int> parts = parse_integers(text, ':').value_or(std::vector<int>());
  if (parts.size() != 2 && parts.size() != 3) {
    refuse("--m-range: '{}' is not LOW:HIGH or LOW:HIGH:STEP, in integers below 2^31", text);
  }
  return {parts[0], parts[1], parts.size() == 3 ? parts[2] : 1};
}

aot::FollowingDims parse_following(std::string_view text) {
  const std::size_t equals = text.find('=');
  const auto dims = equals != std::string_view::npos ? parse_integers(text.substr(equals + 1), ',') : std::nullopt;
  if (!dims) refuse("--follows-m: '{}' is not NAME=DIM, NAME=DIM,DIM or NAME=", text);
  return {std::string(text.substr(0, equals)), *dims};
}

}  // namespace

void export_command(const Call& call, const ExportSettings& settings, const std::string& arch,
                    const std::string& folder) {
  aot::ExportRequest request{settings.symbol, call.layouts(), call.options(), facts_for(arch)};
  if (!settings.range.empty()) request.range = parse_range(settings.range);
  for (const std::string& text : settings.following) request.following.push_back(parse_following(text));
  const std::string stem = (std::filesystem::path(folder) / settings.symbol).string();
  const OutputFiles written({stem + ".h", stem + ".c"}, call.input_paths());
  const aot::ExportedFiles files = aot::export_program(parse(call.text()), request);
  written.write([&](std::size_t index, OutputFile& file) { file.write(index == 0 ? files.header : files.source); });

  fmt::print("wrote {0}.h and {0}.c: {1} kernels for {2}, which serve {3} values of M\n", stem, files.kernels,
             request.gpu.arch(), files.row_counts);
  if (files.refused_row_counts > 0) {
    fmt::print("the other {} are refused, since the operands do not fit the program there\n", files.refused_row_counts);
  }
}

}  // namespace epifuse::cli
