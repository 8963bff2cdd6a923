// The limits of the language. Each is refused by name, as soon as it is passed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace epifuse {

constexpr std::size_t kMaxTextBytes = std::size_t{256} * 1024;
constexpr std::size_t kMaxNesting = 200;
constexpr std::size_t kMaxOperations = 4096;
constexpr std::size_t kMaxInputs = 32;
constexpr std::size_t kMaxOutputs = 16;
constexpr std::size_t kMaxProducts = 32;
constexpr std::size_t kMaxRank = 8;
/// M, N and K stay below this, so that kernels can count them in 32 bits.
constexpr std::int64_t kSizeLimit = std::int64_t{1} << 31;

}  // namespace epifuse
