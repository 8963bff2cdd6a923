// Times the cost model's best configurations of the fused kernel, and records the winner.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/compiler.h"
#include "runtime/launcher.h"

namespace epifuse {

struct TuneSettings {
  /// How many of the configurations to try.
  std::size_t candidates = 12;
  /// The most GPU time to spend. A small problem takes far less.
  double seconds = 4;
  /// Told of each step as it begins, as in ("timing", 3, 12).
  std::function<void(std::string_view activity, std::size_t done, std::size_t total)> progress;
};

struct Trial {
  std::string label;
  /// Microseconds a call in the short round, and in the long runs of the close ones. 0 if it had none.
  double short_us = 0;
  double sustained_us = 0;
  /// Why it was not timed, or empty.
  std::string dropped;
};

struct TuneReport {
  /// In the cost model's order.
  std::vector<Trial> trials;
  std::size_t winner = 0;

  [[nodiscard]] const std::string& label() const { return trials[winner].label; }
};

/// One line for each trial, under a heading.
std::string format_table(const TuneReport& report);

/// Waits for `stream`, which must not be capturing, and runs trials on the operands and numbers of `call`. It writes
/// none of the caller's memory. Throws cu::OutOfMemory if there is no room for scratch outputs.
TuneReport tune(const Compiler& compiler, const Gpu& gpu, const Bindings& call, cu::Stream stream,
                const TuneSettings& settings = {});

}  // namespace epifuse
