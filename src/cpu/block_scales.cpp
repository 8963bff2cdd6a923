#include "cpu/block_scales.h"

#include "ir/product.h"
#include "ir/types.h"

namespace epifuse::cpu {

Array dequantise(const Array& operand, const Array& scales) {
  Array result = copy_as(operand, DType::Float32);
  const Array dense_scales = copy_as(scales, DType::Float32);
  const std::int64_t k = operand.shape.back();
  const std::int64_t lines = operand.shape.rbegin()[1];
  const std::int64_t scale_lines = scales.shape.rbegin()[1];
  const int side = lines_per_scale(scales.shape, lines);
  for (std::int64_t line = 0; line * k < element_count(operand.shape); ++line) {
    float* const values = static_cast<float*>(result.data) + line * k;
    const float* const own = static_cast<const float*>(dense_scales.data) +
                             (line / lines * scale_lines + line % lines / side) * scales.shape.back();
    for (std::int64_t at = 0; at < k; ++at) values[at] *= own[at / kScaleBlock];
  }
  return result;
}

}  // namespace epifuse::cpu
