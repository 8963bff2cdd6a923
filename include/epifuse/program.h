// Matrix products and the work around them, compiled on first use.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "epifuse/allocator.h"
#include "epifuse/error.h"
#include "epifuse/options.h"
#include "epifuse/tensor.h"

namespace epifuse {

struct Arguments {
  /// For a program with `accum`, shaped as in `a @ b`. One that writes its own products takes only `inputs`.
  Tensor a;
  Tensor b;
  /// One for each of `Program::parameters()`, in order.
  std::vector<Input> inputs;
  /// Empty, or one for each output: the tensor to write, or nothing for a fresh one.
  std::vector<std::optional<Tensor>> out;
};

enum class Target : std::uint8_t { Cuda, Ptx, Cubin, Cutlass };

/// Copies share their compiled kernels, and any number of threads may use one at once.
class Program {
 public:
  /// Parses `text`, one Python function, and never runs it.
  explicit Program(std::string_view text, const Options& options = {});

  [[nodiscard]] const std::string& name() const;
  /// Every parameter but `accum`.
  [[nodiscard]] const std::vector<std::string>& parameters() const;
  /// Whether a call begins with `a` and `b`.
  [[nodiscard]] bool takes_accum() const;

  /// Queues the work on `stream`, a `CUstream`; host tensors are computed before it returns. Gives every output.
  std::vector<Tensor> run(const Arguments& arguments, Allocator& allocator, void* stream = nullptr) const;

  // These read only the layouts of the tensors, so `data` may be null, and they need no GPU. They throw what `run`
  // would. An empty `arch` is the GPU present, or else "sm_90a".
  [[nodiscard]] std::vector<OutputType> outputs(const Arguments& arguments) const;
  [[nodiscard]] std::string explain(const Arguments& arguments, std::string_view arch = {}) const;
  [[nodiscard]] std::string emit(const Arguments& arguments, Target target, std::string_view arch = {}) const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace epifuse
