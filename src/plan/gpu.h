// What the planner knows of a GPU.
#pragma once

#include <cstdint>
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

/// The best-known card of an architecture such as "sm_90a". Throws an Error for one that is unknown or before sm_80.
GpuFacts typical_gpu(std::string_view arch);

}  // namespace epifuse
