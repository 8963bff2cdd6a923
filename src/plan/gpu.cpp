#include "plan/gpu.h"

#include <fmt/format.h>

#include <array>

#include "epifuse/error.h"

namespace epifuse {

std::string GpuFacts::arch() const { return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : ""); }

GpuFacts typical_gpu(std::string_view arch) {
  constexpr std::int64_t kMiB = 1 << 20;
  static const std::array<GpuFacts, 10> cards = {{
      {"A100", 80, 108, 166912, 40 * kMiB},
      {"A10", 86, 72, 101376, 6 * kMiB},
      {"Jetson AGX Orin", 87, 16, 166912, 4 * kMiB},
      {"L40S", 89, 142, 101376, 96 * kMiB},
      {"H100", 90, 132, 232448, 50 * kMiB},
      {"B200", 100, 148, 232448, 126 * kMiB},
      {"B300", 103, 148, 232448, 126 * kMiB},
      {"Jetson Thor", 110, 20, 232448, 32 * kMiB},
      {"RTX 5090", 120, 170, 101376, 96 * kMiB},
      {"GB10", 121, 48, 101376, 24 * kMiB},
  }};
  std::string known;
  for (const GpuFacts& card : cards) {
    if (arch == card.arch() || arch == fmt::format("sm_{}", card.capability)) return card;
    known += (known.empty() ? "" : ", ") + card.arch();
  }
  throw Error(fmt::format("unknown architecture '{}': epifuse runs on {}", arch, known));
}

}  // namespace epifuse
