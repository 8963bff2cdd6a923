// All that can be worked out from a call's layouts, so that a later call with the same ones only checks and launches.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "api/backends.h"
#include "api/operands.h"
#include "lang/syntax.h"

namespace epifuse {

/// Every method takes operands with the layouts of those that it was made from.
class PreparedCall {
 public:
  /// `function` must outlive the call.
  PreparedCall(const Function& function, const Options& options, const Operands& operands);

  [[nodiscard]] const Compiler& compiler() const { return compiler_; }
  [[nodiscard]] const std::vector<OutputType>& outputs() const { return outputs_; }

  /// Whether the numbers that shaped the graph have the same values in `inputs`.
  [[nodiscard]] bool serves(std::span<const Input> inputs) const;

  /// The checks that depend on addresses, which change from call to call.
  void check_aliases(const Operands& operands) const;

  std::vector<Tensor> run(const Operands& operands, Allocator& allocator, void* stream) const;

 private:
  /// Made by the first run, since it may compile, and again by the next if that fails.
  [[nodiscard]] const Runner& runner() const;

  const Function& function_;
  Compiler compiler_;
  std::vector<OutputType> outputs_;

  mutable std::mutex runner_mutex_;
  mutable std::atomic<bool> has_runner_ = false;
  mutable std::unique_ptr<Runner> runner_;
};

}  // namespace epifuse
