// All that planning knows of a problem before a tile is chosen.
#pragma once

#include <cstdint>
#include <vector>

#include "epifuse/options.h"
#include "plan/gpu.h"
#include "plan/operands.h"
#include "plan/traffic.h"

namespace epifuse {

enum class MainLoop : std::uint8_t {
  Wgmma,
  /// Adds each step's fp8 sums in float32.
  PromotedWgmma,
  /// mma.sync, or for true float32 plain FMA.
  Portable,
};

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
  MainLoop main_loop = MainLoop::Wgmma;
  bool is_tf32 = false;
  std::int64_t steps = 0;
  std::vector<GemmLayout> gemms;
  /// The Cells' own, and then the repacked operands.
  std::vector<Temporary> temporaries;

  [[nodiscard]] bool is_hopper() const { return main_loop != MainLoop::Portable; }
};

/// Throws a DeviceError if the options ask for a back end that the GPU lacks.
Analysis analyse(const Problem& problem, const Cells& cells, const GpuFacts& gpu, const Options& options);

}  // namespace epifuse
