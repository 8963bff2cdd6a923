#include "cli/random_data.h"

#include <cstddef>
#include <numbers>
#include <vector>

#include "cpu/array.h"
#include "cpu/parallel.h"
#include "ir/convert.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

/// Output `index` of SplitMix64, which needs no earlier one.
std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t x = seed + (index + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

float sample(DType dtype, std::uint64_t bits) {
  if (dtype == DType::Bool) return static_cast<float>(bits & 1);
  if (!is_floating(dtype)) return static_cast<float>(bits & 15) - (dtype == DType::UInt8 ? 0.0F : 8.0F);
  // Four uniform numbers add up to a bell of variance 1/3, with no call whose last bit depends on the C library.
  constexpr int kUnit = 0xFFFF;
  int sum = -2 * kUnit;
  for (; bits != 0; bits >>= 16) sum += static_cast<int>(bits & kUnit);
  return static_cast<float>(sum) * (std::numbers::sqrt3_v<float> / kUnit);
}

}  // namespace

void fill_random(void* data, DType dtype, std::int64_t count, std::uint64_t seed) {
  const std::uint64_t start = random_bits(seed, 0);
  cpu::parallel_for(count, cpu::kGrain, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> values(end - begin);
    for (std::int64_t at = begin; at < end; ++at) values[at - begin] = sample(dtype, random_bits(start, at));
    convert({values.data(), DType::Float32}, {static_cast<std::byte*>(data) + begin * bytes_of(dtype), dtype},
            end - begin);
  });
}

}  // namespace epifuse::cli
