// The outputs of a run, shown and saved.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "cpu/array.h"

namespace epifuse::cli {

struct Result {
  std::string name;
  /// Contiguous, on the host.
  cpu::Array values;
};

/// "bfloat16[4, 8]  min -1.5  mean 0.25  max 3", and how many elements are not finite.
std::string summarize(const Tensor& values);

/// Writes one .safetensors file if `path` ends so, and else NAME.npy for each result in the folder `path`.
void save(std::span<const Result> results, const std::filesystem::path& path);

}  // namespace epifuse::cli
