// The subcommands. Each prints to standard output, and throws what goes wrong.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/call.h"
#include "runtime/tuner.h"

namespace epifuse::cli {

/// An empty `output` saves nothing. Returns whether the check passed, if there was one.
bool run_command(const Call& call, const std::string& output, bool with_check);

struct EmitSettings {
  Target target = Target::Cuda;
  // The rest is for CUTLASS alone.
  /// As `evt::make_config` reads them.
  std::string choices;
  /// The entry's name, or empty.
  std::string symbol;
  bool visitors_only = false;
};

/// An empty `output` is standard output.
void emit_command(const Call& call, const EmitSettings& settings, const std::string& arch, const std::string& output);

struct ExportSettings {
  std::string symbol;
  /// LOW:HIGH[:STEP], or empty.
  std::string range;
  /// Each is NAME=DIM,DIM.
  std::vector<std::string> following;
};

void export_command(const Call& call, const ExportSettings& settings, const std::string& arch,
                    const std::string& folder);

void bench_command(const Call& call, double seconds);
void tune_command(const Call& call, const TuneSettings& settings);

void info_command();
void list_cache_command();
void clear_cache_command();

/// "1.5 MiB".
std::string format_bytes(std::uint64_t bytes);

}  // namespace epifuse::cli
