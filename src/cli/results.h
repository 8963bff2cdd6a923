// The outputs of a run, shown and saved.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "cli/output_file.h"
#include "cpu/array.h"
#include "epifuse/program.h"

namespace epifuse::cli {

struct Result {
  std::string name;
  /// Contiguous, on the host.
  cpu::Array values;
};

/// "bfloat16[4, 8]  min -1.5  mean 0.25  max 3", and how many elements are not finite.
std::string summarize(const Tensor& values);

/// The files that `-o target` stands for: one .safetensors file, one .npy file, or NAME.npy for each output in a
/// folder.
std::vector<std::filesystem::path> result_paths(std::span<const OutputType> outputs,
                                                const std::filesystem::path& target);

/// `files` has the paths of `result_paths`.
void save(std::span<const Result> results, const OutputFiles& files);

}  // namespace epifuse::cli
