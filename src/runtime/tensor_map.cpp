#include "runtime/tensor_map.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace epifuse {

TensorMapModes modes_of(const TensorMapSpec& spec) {
  constexpr std::array kTypes = {cu::kMapUInt8, cu::kMapUInt16, cu::kMapUInt32, cu::kMapUInt64};
  constexpr std::array kSwizzles = {cu::kSwizzleNone, cu::kSwizzle32, cu::kSwizzle64, cu::kSwizzle128};
  return {.type = spec.tf32 ? cu::kMapTf32 : kTypes.at(std::countr_zero(static_cast<unsigned>(spec.element_bytes))),
          .swizzle = kSwizzles.at(std::bit_width(static_cast<unsigned>(spec.swizzle_bytes / 32))),
          .l2_promotion = spec.l2_promotion_bytes == 256 ? cu::kPromote256 : cu::kPromote128};
}

cu::TensorMap encode_tensor_map(const TensorMapSpec& spec, void* base) {
  std::array<std::uint64_t, 3> sizes{};
  std::array<std::uint64_t, 2> strides{};
  std::array<std::uint32_t, 3> box{1, 1, 1};
  std::copy(spec.sizes.begin(), spec.sizes.end(), sizes.begin());
  std::copy(spec.byte_strides.begin(), spec.byte_strides.end(), strides.begin());
  std::copy(spec.box.begin(), spec.box.end(), box.begin());
  constexpr std::array<std::uint32_t, 3> kEveryElement{1, 1, 1};
  const TensorMapModes modes = modes_of(spec);

  cu::TensorMap map{};
  const cu::Result result = cu::driver().encode_tensor_map(
      &map, modes.type, sizes.size(), base, sizes.data(), strides.data(), box.data(), kEveryElement.data(),
      cu::kInterleaveNone, modes.swizzle, modes.l2_promotion, cu::kFillZeros);
  if (result != cu::kSuccess) {
    cu::fail(result, fmt::format("encode the tensor map at {} of {}-byte elements, sizes [{}], byte strides [{}], box "
                                 "[{}] and swizzle {}",
                                 base, spec.element_bytes, fmt::join(sizes, ", "), fmt::join(strides, ", "),
                                 fmt::join(box, ", "), spec.swizzle_bytes));
  }
  return map;
}

}  // namespace epifuse
