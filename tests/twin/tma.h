// Tensor maps.
#pragma once

#include <array>
#include <cstdint>

namespace twin {

/// What the twin keeps in a CUtensorMap.
struct TensorMap {
  static constexpr std::uint64_t kMagic = 0x70616D6E697774;

  std::uint64_t magic = kMagic;
  char* base = nullptr;
  std::array<std::uint64_t, 3> sizes{};
  std::array<std::uint64_t, 2> byte_strides{};
  std::array<std::uint32_t, 3> box{};
  std::uint32_t element_bytes = 0;
  /// 16 for none.
  std::uint32_t swizzle_bytes = 16;
  bool tf32 = false;
};
static_assert(sizeof(TensorMap) <= 128);

/// Fails where cuTensorMapEncodeTiled would.
void validate(const TensorMap& map);

}  // namespace twin
