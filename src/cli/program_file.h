// The PROGRAM of a command line: FILE.py, FILE.py:FUNCTION, or - for standard input.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "epifuse/options.h"

namespace epifuse::cli {

struct ProgramFile {
  std::filesystem::path path;
  std::string text;
  /// The command line's, and where it left a default, those of a picked function's `@fuse(...)`.
  Options options;
};

/// A file that is no program by itself gives its one `@fuse` function. Throws an InputError or a ProgramError.
ProgramFile read_program(const std::string& word, const Options& options);

/// The back ends, as `--backend` and `fuse` name them.
const std::vector<std::pair<std::string, Backend>>& backend_names();

}  // namespace epifuse::cli
