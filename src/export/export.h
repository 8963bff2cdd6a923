// A program as a C header and a C source, with its kernels built in, that need only the CUDA driver.
//
// Compilation is for one shape, and no run-time size is in a kernel's text. So the program is planned at every M of the
// range. Plans that differ only in their integers share one C function, which looks those up by M.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "epifuse/program.h"
#include "export/rows.h"
#include "lang/syntax.h"
#include "plan/gpu.h"

namespace epifuse::aot {

struct ExportRequest {
  /// The C function's, which also begins the names of all else that the header declares.
  std::string name;
  /// Layouts with no gaps, at one M. Outputs are contiguous.
  Arguments example;
  Options options;
  GpuFacts gpu;
  /// By default, from 1 to the example's M.
  std::optional<RowRange> range;
  /// The dims that grow with M, for those inputs whose dims should not be guessed.
  std::vector<FollowingDims> following;
};

struct ExportedFiles {
  /// NAME.h and NAME.c.
  std::string header;
  std::string source;
  /// The values of M in the range at which the operands fit the program. The C function refuses the others.
  std::int64_t row_counts = 0;
  std::int64_t refused_row_counts = 0;
  std::int64_t kernels = 0;
};

ExportedFiles export_program(const Function& function, const ExportRequest& request);

}  // namespace epifuse::aot
