// A matrix product and its epilogue, compiled on first use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "epifuse/error.h"
#include "epifuse/tensor.h"

namespace epifuse {

enum class Backend : std::uint8_t { Auto, Hopper, Portable, Cutlass, Cpu };

struct Options {
  /// The type of outputs that are neither cast nor reduced. By default A's, or bfloat16 for fp8 and int8.
  std::optional<DType> out_dtype;
  /// Leave fp8 sums in the tensor cores instead of promoting them to float32 every 128 of K.
  bool fast_accum = false;
  /// Let float32 operands be rounded to tf32.
  bool tf32 = false;
  /// Time the best candidates on first use, and keep the winner on disk.
  bool tune = false;
  /// The most multiprocessors to occupy; 0 is all of them.
  int max_sms = 0;
  Backend backend = Backend::Auto;
};

struct Arguments {
  /// Shaped as in `a @ b`.
  Tensor a;
  Tensor b;
  /// One for each of `Program::parameters()`, in order.
  std::vector<Input> inputs;
  /// Empty, or one for each output: the tensor to write, or nothing for a fresh one.
  std::vector<std::optional<Tensor>> out;
  /// More columns of A: the product is then `cat([a, a_tail], 1) @ b`. All three are matrices, the parts have one type,
  /// and a row of `a` holds a multiple of 128 bytes.
  std::optional<Tensor> a_tail = std::nullopt;
};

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

enum class Target : std::uint8_t { Cuda, Ptx, Cubin, Cutlass };

/// Copies share their compiled kernels, and any number of threads may use one at once.
class Program {
 public:
  /// Parses `text`, one Python function, and never runs it.
  explicit Program(std::string_view text, const Options& options = {});

  [[nodiscard]] const std::string& name() const;
  /// Every parameter but `accum`.
  [[nodiscard]] const std::vector<std::string>& parameters() const;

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
