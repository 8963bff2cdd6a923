// C code for one M, with holes where integers go. Sketches with the same text serve all their Ms as one function.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "export/runs.h"

namespace epifuse::aot {

struct Sketch {
  /// Each `kHole` in it stands for the next of `integers`.
  std::string text;
  std::vector<std::int64_t> integers;

  static constexpr char kHole = '$';

  /// Appends `code`, whose holes `values` fill.
  void add(std::string_view code, const std::vector<std::int64_t>& values = {}) {
    text += code;
    integers.insert(integers.end(), values.begin(), values.end());
  }
};

/// The C arrays of runs, each printed once however many holes it fills.
class RunTables {
 public:
  /// A literal, or a look-up at `call->row`.
  std::string expression(const Runs& runs);
  [[nodiscard]] const std::string& definitions() const { return definitions_; }

 private:
  std::map<std::vector<Run>, std::size_t> ids_;
  std::string definitions_;
};

/// The integers of sketches that have one text.
class SketchFamily {
 public:
  /// `row` is the position of the sketch's M in the range, above every earlier one.
  void add(std::int64_t row, const std::vector<std::int64_t>& integers);
  /// `text` with its holes filled.
  std::string print(std::string_view text, RunTables& tables) const;

 private:
  std::vector<Runs> holes_;
};

}  // namespace epifuse::aot
