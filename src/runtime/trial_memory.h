// The memory that trials run on. They read the caller's operands, or copies of them, and write only to scratch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ir/problem.h"
#include "runtime/agreement.h"
#include "runtime/launcher.h"

namespace epifuse {

/// It lives within a DeviceScope, and its work goes on `stream`.
class TrialMemory {
 public:
  /// `call` has the layouts of `problem`; its outputs and workspace are not used. Throws cu::OutOfMemory.
  TrialMemory(const Problem& problem, const Bindings& call, std::int64_t workspace_bytes, cu::Stream stream);

  /// Copies the operands until a walk over all the sets finds none of them in L2, as far as memory allows.
  void add_cold_sets(std::int64_t l2_bytes, int most_sets);

  [[nodiscard]] int set_count() const { return static_cast<int>(sets_.size()); }
  /// Set 0 is the caller's.
  [[nodiscard]] Bindings bindings(int set) const;

  /// Fills the outputs with NaN, or -1, so that an element that is left unwritten shows.
  void poison_outputs() const;
  /// Stretches from all over each output, its two ends among them.
  [[nodiscard]] Samples sample_outputs() const;

 private:
  std::byte* allocate(std::int64_t bytes);
  /// Gives each tensor memory of its own, in the same layout and alignment.
  void move_to_scratch(const std::vector<Tensor*>& tensors, bool copy);

  cu::Stream stream_;
  std::vector<Owned> allocations_;
  std::vector<std::vector<Input>> sets_;
  std::vector<Tensor> outputs_;
  std::span<const Number> numbers_;
  void* workspace_;
};

}  // namespace epifuse
