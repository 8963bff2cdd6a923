// What every back end does.
#pragma once

#include <span>

#include "epifuse/allocator.h"
#include "epifuse/tensor.h"

namespace epifuse {

/// What changes from call to call. Of the tensors only `data` is read.
struct Bindings {
  std::span<const Input> inputs;
  std::span<const Tensor> outputs;
  std::span<const Number> numbers;
  void* workspace = nullptr;
};

/// Runs the calls that have one Problem's layouts, from any number of threads at once.
class Runner {
 public:
  virtual ~Runner() = default;

  /// `call` is checked, and has all but its workspace, which comes from `allocator`. `stream` is a `CUstream`.
  virtual void run(Bindings call, Allocator& allocator, void* stream) const = 0;
};

}  // namespace epifuse
