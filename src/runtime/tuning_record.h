// The tuner's choices, kept in memory and on disk. A record serves every problem with the same operations, options,
// GPU, types and kinds of layout, and whose sizes fall in the same buckets.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "compiler/compiler.h"

namespace epifuse {

/// The largest size of `size`'s bucket: a power of two up to 256, and from there one of four to each doubling.
std::int64_t size_bucket(std::int64_t size);

/// The label, which the Compiler may no longer offer.
std::optional<std::string> read_tuning_record(const Compiler& compiler, const GpuFacts& gpu);
void write_tuning_record(const Compiler& compiler, const GpuFacts& gpu, const std::string& label);

/// "bfloat16[4096, 1024] @ bfloat16[1024, 512] on NVIDIA H100".
std::string describe(const Compiler& compiler, const GpuFacts& gpu);

}  // namespace epifuse
