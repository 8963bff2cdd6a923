#include "runtime/tuner.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "ir/types.h"
#include "runtime/environment.h"
#include "runtime/kernel_cache.h"
#include "runtime/ranking.h"
#include "runtime/timing.h"
#include "runtime/trial_memory.h"
#include "runtime/tuning_record.h"

namespace epifuse {
namespace {

/// Spills beyond those of the best candidate, since a large epilogue may spill in all of them.
constexpr std::int64_t kTolerableSpillBytes = 512;
/// The budget in calls, where that is less than the settings' seconds.
constexpr double kBudgetCalls = 32000;
/// A graph lasts about this long, so that the gaps between replays do not count.
constexpr double kGraphSeconds = 2e-3;
constexpr double kMostCallsInGraph = 64;
/// However short the budget, a candidate is checked, replayed once to upload it and timed twice, and may go on.
constexpr double kLeastCallsPerCandidate = 5;

struct Candidate {
  std::size_t rank;
  Launcher launcher;
  std::int64_t spilled_bytes;
};

class Tuner {
 public:
  Tuner(const Compiler& compiler, const Gpu& gpu, const TuneSettings& settings)
      : compiler_(compiler), gpu_(gpu), settings_(settings) {}

  TuneReport run(const Bindings& call) {
    load_candidates();
    drop_spillers();
    std::int64_t workspace_bytes = 0;
    for (const Candidate& candidate : field_) {
      workspace_bytes = std::max(workspace_bytes, candidate.launcher.workspace_bytes());
    }
    TrialMemory memory(compiler_.problem(), call, workspace_bytes, stream_.get());
    const double call_seconds = estimate_call(memory);
    drop_unaffordable(call_seconds);
    drop_dissenters(memory);
    race(memory, call_seconds);
    return report_;
  }

 private:
  void load_candidates() {
    std::vector<std::string> labels = compiler_.configurations(gpu_.facts);
    labels.resize(std::clamp<std::size_t>(settings_.candidates, 1, labels.size()));
    tell("compiling", 0, labels.size());
    std::vector<Executable> executables;
    for (const std::string& label : labels) {
      executables.push_back(compiler_.build(gpu_.facts, label));
      report_.trials.push_back({label});
    }
    precompile(executables, gpu_.facts.arch());
    for (std::size_t rank = 0; rank < labels.size(); ++rank) {
      try {
        field_.push_back({rank, Launcher(executables[rank], gpu_), spills_of(executables[rank])});
      } catch (const cu::OutOfMemory&) {
        throw;
      } catch (const DeviceError& error) {
        if (field_.empty() && rank + 1 == labels.size()) throw;
        const std::string_view message = error.what();
        report_.trials[rank].dropped = message.substr(0, message.find('\n'));
      }
    }
  }

  [[nodiscard]] std::int64_t spills_of(const Executable& executable) const {
    std::int64_t bytes = 0;
    for (const KernelLaunch& kernel : executable.launches) {
      bytes += spilled_bytes(compile_kernel(kernel, gpu_.facts.arch()).log);
    }
    return bytes;
  }

  /// `reason(i)` is empty if `field_[i]` may stay.
  void drop(const std::function<std::string(std::size_t)>& reason) {
    for (std::size_t i = 0; i < field_.size(); ++i) report_.trials[field_[i].rank].dropped = reason(i);
    std::erase_if(field_, [&](const Candidate& candidate) { return !report_.trials[candidate.rank].dropped.empty(); });
  }

  void drop_spillers() {
    std::int64_t least = field_[0].spilled_bytes;
    for (const Candidate& candidate : field_) least = std::min(least, candidate.spilled_bytes);
    drop([&](std::size_t i) {
      const std::int64_t bytes = field_[i].spilled_bytes;
      return bytes > least + kTolerableSpillBytes ? fmt::format("spills {} bytes", bytes) : "";
    });
  }

  [[nodiscard]] double estimate_call(const TrialMemory& memory) const {
    const auto call = [&] { field_[0].launcher.launch(memory.bindings(0), stream_.get()); };
    call();
    return seconds_on_device(stream_.get(), call);
  }

  void drop_unaffordable(double call_seconds) {
    const double affordable = std::max(1.0, std::floor(settings_.seconds / (call_seconds * kLeastCallsPerCandidate)));
    drop([&](std::size_t i) { return static_cast<double>(i) < affordable ? "" : "no time was left for it"; });
  }

  void drop_dissenters(const TrialMemory& memory) {
    std::vector<Samples> results;
    for (const Candidate& candidate : field_) {
      tell("checking", results.size(), field_.size());
      memory.poison_outputs();
      candidate.launcher.launch(memory.bindings(0), stream_.get());
      results.push_back(memory.sample_outputs());
    }
    const std::vector<bool> majority = find_majority(results);
    drop([&](std::size_t i) { return majority[i] ? "" : "disagrees with the others"; });
  }

  void race(TrialMemory& memory, double call_seconds) {
    const int least_calls = static_cast<int>(std::min(std::ceil(kGraphSeconds / call_seconds), kMostCallsInGraph));
    memory.add_cold_sets(gpu_.facts.l2_bytes, least_calls);
    const auto calls = static_cast<int>(round_up(least_calls, memory.set_count()));
    std::vector<Replay> replays;
    replays.reserve(field_.size());
    for (const Candidate& candidate : field_) {
      replays.emplace_back(stream_.get(), calls, [&](int call) {
        candidate.launcher.launch(memory.bindings(call % memory.set_count()), stream_.get());
      });
    }

    const double budget = std::min(settings_.seconds, call_seconds * kBudgetCalls);
    double spent = 0;
    const Ranking ranking = rank_candidates(field_.size(), budget, [&](std::size_t candidate, double seconds) {
      tell("timing", static_cast<std::size_t>(100 * spent / budget), 100);
      spent += seconds;
      return replays[candidate].sustain(seconds);
    });
    for (std::size_t i = 0; i < field_.size(); ++i) {
      report_.trials[field_[i].rank].short_us = ranking.short_runs[i] * 1e6;
      report_.trials[field_[i].rank].sustained_us = ranking.long_runs[i] * 1e6;
    }
    report_.winner = field_[ranking.winner].rank;
  }

  void tell(std::string_view activity, std::size_t done, std::size_t total) const {
    if (settings_.progress) settings_.progress(activity, done, total);
  }

  const Compiler& compiler_;
  const Gpu& gpu_;
  const TuneSettings& settings_;
  /// The caller's may be the default stream, which cannot capture.
  Owned stream_ = create_stream();
  std::vector<Candidate> field_;
  TuneReport report_;
};

}  // namespace

std::string format_table(const TuneReport& report) {
  std::size_t width = std::string_view("configuration").size();
  for (const Trial& trial : report.trials) width = std::max(width, trial.label.size());
  const auto time = [](double us) { return us > 0 ? fmt::format("{:.2f}", us) : "-"; };
  std::string table = fmt::format("rank  {:<{}}  {:>10}  {:>12}\n", "configuration", width, "short us", "sustained us");
  for (std::size_t rank = 0; rank < report.trials.size(); ++rank) {
    const Trial& trial = report.trials[rank];
    const std::string note = rank == report.winner ? "chosen" : trial.dropped;
    table += fmt::format("{:>4}  {:<{}}  {:>10}  {:>12}{}{}\n", rank, trial.label, width, time(trial.short_us),
                         time(trial.sustained_us), note.empty() ? "" : "  ", note);
  }
  return table;
}

TuneReport tune(const Compiler& compiler, const Gpu& gpu, const Bindings& call, cu::Stream stream,
                const TuneSettings& settings) {
  const DeviceScope scope(gpu);
  const RelaxedCaptureScope relaxed;  // another thread may be capturing
  synchronize(stream);
  TuneReport report = Tuner(compiler, gpu, settings).run(call);
  write_tuning_record(compiler, gpu.facts, report.label());
  if (is_logged("tune"))
    fmt::print(stderr, "epifuse: tuned {}\n{}", describe(compiler, gpu.facts), format_table(report));
  return report;
}

}  // namespace epifuse
