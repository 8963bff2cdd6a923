// What the planner knows of a GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace epifuse {

struct GpuFacts {
  std::string name;
  /// The compute capability: 90 for Hopper.
  int capability = 0;
  int sms = 0;
  /// The most that one block may ask for.
  int shared_bytes = 0;
  std::int64_t l2_bytes = 0;

  /// As NVRTC spells it: "sm_90a", "sm_80".
  [[nodiscard]] std::string arch() const;
};

/// 90 for "sm_90", "sm_90a" or "compute_90". Throws an Error for any other form, and for one before sm_80.
int capability_of(std::string_view arch);

/// The best-known card of an architecture, if epifuse lists one.
std::optional<GpuFacts> listed_gpu(std::string_view arch);

/// The listed card, or else one like the nearest before it, with the shared memory that every GPU since sm_80 has.
GpuFacts typical_gpu(std::string_view arch);

}  // namespace epifuse
