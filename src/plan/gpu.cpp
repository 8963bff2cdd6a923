#include "plan/gpu.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <iterator>

#include "epifuse/error.h"

namespace epifuse {
namespace {

constexpr int kLeastSharedBytes = 101376;

/// By rising capability.
const auto& cards() {
  constexpr std::int64_t kMiB = 1 << 20;
  static const auto table = std::to_array<GpuFacts>({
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
  });
  return table;
}

/// The last card whose capability is at most `capability`.
const GpuFacts& nearest_card(int capability) {
  return *std::prev(std::ranges::upper_bound(cards(), capability, {}, &GpuFacts::capability));
}

}  // namespace

std::string GpuFacts::arch() const { return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : ""); }

int capability_of(std::string_view arch) {
  int capability = 0;
  if (arch.starts_with("sm_") || arch.starts_with("compute_")) {
    std::string_view digits = arch.substr(arch.find('_') + 1);
    // These ask for more instructions, which only the kernels for sm_90a use.
    if (digits.ends_with('a') || digits.ends_with('f')) digits.remove_suffix(1);
    if (std::from_chars(digits.begin(), digits.end(), capability).ptr != digits.end()) capability = 0;
  }
  if (capability < cards().front().capability) {
    throw Error(fmt::format("unknown architecture '{}': epifuse runs on sm_80 and later, such as sm_90a", arch));
  }
  return capability;
}

std::optional<GpuFacts> listed_gpu(std::string_view arch) {
  const int capability = capability_of(arch);
  const GpuFacts& card = nearest_card(capability);
  return card.capability == capability ? std::optional(card) : std::nullopt;
}

GpuFacts typical_gpu(std::string_view arch) {
  if (const std::optional<GpuFacts> listed = listed_gpu(arch)) return *listed;
  const int capability = capability_of(arch);
  GpuFacts facts = nearest_card(capability);
  facts.name = "a GPU like the " + facts.name;
  facts.capability = capability;
  facts.shared_bytes = kLeastSharedBytes;
  return facts;
}

}  // namespace epifuse
