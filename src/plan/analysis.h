// All that planning knows of a problem before a tile is chosen.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "epifuse/options.h"
#include "plan/gpu.h"
#include "plan/main_loops.h"
#include "plan/operands.h"
#include "plan/recipe.h"
#include "plan/traffic.h"

namespace epifuse {

struct GemmLayout {
  const Gemm* lowered = nullptr;
  AxisLayout rows;
  OperandPlan a;
  OperandPlan b;
  /// For each segment.
  std::vector<AxisLayout> columns;
  std::vector<Traffic> traffic;
  /// What the epilogues read and write in all.
  double epilogue_bytes = 0;
};

/// It points into the Problem and the Cells that it was made from.
struct Analysis {
  const Problem* problem = nullptr;
  const Cells* cells = nullptr;
  GpuFacts gpu;
  /// Those that may be used.
  int sms = 0;
  const MainLoop* main_loop = nullptr;
  bool is_tf32 = false;
  /// If the main loop decodes B: how, for each block, and the recipe that all share if they have one.
  std::vector<Decoding> decodings;
  std::optional<Recipe> recipe;
  /// If so: the same problem, with B computed into the workspace.
  std::shared_ptr<const Analysis> undecoded;
  /// If the main loop gathers A's rows or decodes B, `cells` are these, which lack the sweeps that would.
  std::shared_ptr<const Cells> pruned_cells;
  /// The main loop takes `steps` steps of `step_k` elements of K. With ragged K, a mean group does.
  int step_k = 0;
  std::int64_t steps = 0;
  /// One past each stretch's last step. A stretch starts a step of its own, and zeros fill its last.
  std::vector<std::int64_t> stretch_ends;
  std::vector<GemmLayout> gemms;
  /// The Cells' own, and then the repacked operands.
  std::vector<Temporary> temporaries;

  [[nodiscard]] const Skeleton& skeleton() const { return main_loop->skeleton; }
  [[nodiscard]] Ragged ragged() const { return problem->product.ragged; }
  [[nodiscard]] bool is_sparse() const { return main_loop->wgmma_a == WgmmaA::Sparse; }
  /// Whether the options leave SMs to other work, on which no block of ours may run or wait.
  [[nodiscard]] bool leaves_sms_free() const { return sms < gpu.sms; }
  /// Whether TMA is spared filling the rows past A's last with zeros, which takes it longer than loading them would.
  [[nodiscard]] bool trims_a(const GemmLayout& layout) const;
  /// The bytes of a row of A, or a column of B, in one step.
  [[nodiscard]] int step_bytes(const OperandPlan& operand) const;
  /// The elements along K of one of its boxes. A step that is longer than a swizzled row takes several.
  [[nodiscard]] int box_k(const OperandPlan& operand) const;
  /// The most rows that a tile of the main loop that decodes should have room for. A larger group takes several.
  [[nodiscard]] std::int64_t decoded_rows() const;
  [[nodiscard]] bool decodes() const { return !decodings.empty(); }
};

/// Throws a DeviceError if the options ask for a back end that the GPU lacks.
Analysis analyse(const Problem& problem, const Cells& cells, const GpuFacts& gpu, const Options& options);

}  // namespace epifuse
