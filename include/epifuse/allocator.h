// How a call gets its memory.
#pragma once

#include <cstddef>
#include <string>

#include "epifuse/tensor.h"

namespace epifuse {

struct OutputType {
  /// The returned variable's name, or else `out0`, `out1` by position. No two are alike.
  std::string name;
  DType dtype = DType::Float32;
  Shape shape;
};

/// Gives a call its memory, on A's device and aligned to 16 bytes, so that the caller's framework accounts for it.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Room for a contiguous output.
  virtual void* output(std::size_t index, const OutputType& type) = 0;
  /// Scratch memory, which may be reused by work that is queued on the stream after `run` has returned.
  virtual void* workspace(std::size_t bytes) = 0;
};

}  // namespace epifuse
