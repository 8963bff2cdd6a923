#include "runtime/digest.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <vector>

namespace epifuse {

std::string digest(std::initializer_list<std::string_view> parts) {
  std::vector<XXH128_canonical_t> hashes;
  for (const std::string_view part : parts) {
    XXH128_canonicalFromHash(&hashes.emplace_back(), XXH3_128bits(part.data(), part.size()));
  }
  const XXH128_hash_t hash = XXH3_128bits(hashes.data(), hashes.size() * sizeof(XXH128_canonical_t));
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace epifuse
