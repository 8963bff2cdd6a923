#include "export/sketch.h"

#include <fmt/core.h>

#include <limits>

namespace epifuse::aot {
namespace {

std::string literal(std::int64_t value) {
  return value == std::numeric_limits<std::int64_t>::min() ? "INT64_MIN" : std::to_string(value);
}

}  // namespace

std::string RunTables::expression(const Runs& runs) {
  if (runs.is_constant()) return literal(runs.runs()[0].value);
  const auto [entry, is_new] = ids_.try_emplace({runs.runs().begin(), runs.runs().end()}, ids_.size());
  if (is_new) {
    definitions_ += fmt::format("static const efx_run efx_runs_{}[] = {{", entry->second);
    for (std::size_t i = 0; i < runs.runs().size(); ++i) {
      const Run& run = runs.runs()[i];
      definitions_ += fmt::format("{}{{{}, {}, {}}},", i % 4 == 0 ? "\n  " : " ", run.first, literal(run.value),
                                  literal(run.slope));
    }
    definitions_ += "\n};\n";
  }
  return fmt::format("EFX_AT(efx_runs_{})", entry->second);
}

void SketchFamily::add(std::int64_t row, const std::vector<std::int64_t>& integers) {
  holes_.resize(integers.size());
  for (std::size_t i = 0; i < integers.size(); ++i) holes_[i].add(row, integers[i]);
}

std::string SketchFamily::print(std::string_view text, RunTables& tables) const {
  std::string code;
  std::size_t next = 0;
  for (const char character : text) {
    if (character == Sketch::kHole) {
      code += tables.expression(holes_.at(next++));
    } else {
      code += character;
    }
  }
  return code;
}

}  // namespace epifuse::aot
