// Tensor maps in the driver's terms.
#pragma once

#include "emit/executable.h"
#include "runtime/driver.h"

namespace epifuse {

/// The driver's enumerators for a TensorMapSpec.
struct TensorMapModes {
  int type;
  int swizzle;
  int l2_promotion;
};

TensorMapModes modes_of(const TensorMapSpec& spec);

/// `base` is where `spec.base` lies in this call.
cu::TensorMap encode_tensor_map(const TensorMapSpec& spec, void* base);

}  // namespace epifuse
