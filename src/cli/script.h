// Picks one function out of an ordinary Python script, without running any of it.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace epifuse::cli {

struct PickedFunction {
  /// The function and the statements that give the names it reads their values, with the script's other functions
  /// written out where they are called. All other lines are blank, so errors point into the script.
  std::string text;
  /// The keyword arguments of its `@fuse(...)`, as written but for quotes: "tf32" gives "True".
  std::map<std::string, std::string> options;
};

/// The script is read as if imported: what `if __name__ == "__main__":` guards does not count. Throws a ProgramError
/// if it cannot be tokenised, and an InputError if it defines no such function at its top level.
PickedFunction pick_function(std::string_view script, std::string_view name);

/// The top-level functions that are decorated with `fuse`.
std::vector<std::string> fused_functions(std::string_view script);

}  // namespace epifuse::cli
