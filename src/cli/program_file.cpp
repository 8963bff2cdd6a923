#include "cli/program_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iostream>
#include <system_error>

#include "cli/input_error.h"
#include "cli/operand.h"
#include "cli/script.h"
#include "lang/limits.h"
#include "lang/parser.h"
#include "runtime/environment.h"

namespace epifuse::cli {
namespace {

/// A script may be longer than the program that is picked from it.
constexpr std::size_t kMaxScriptBytes = 8 * kMaxTextBytes;

/// Stops a byte past the limit, which is enough to refuse it.
std::string read_start(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& stream = path == "-" ? std::cin : file;
  std::string text(kMaxScriptBytes + 1, '\0');
  stream.read(text.data(), std::ssize(text));
  if (!stream && !stream.eof()) refuse("cannot read the program {}: {}", path, std::generic_category().message(errno));
  text.resize(stream.gcount());
  return text;
}

/// The function to pick when none is named, or empty to take the text as it stands.
std::string implied_function(const std::string& text, const std::string& path) {
  try {
    parse(text);
    return {};
  } catch (const ProgramError&) {
    if (text.size() > kMaxScriptBytes) throw;
    const std::vector<std::string> names = fused_functions(text);
    if (names.empty()) throw;
    if (names.size() > 1) refuse("name one of its functions, as {}:FUNCTION: {}", path, fmt::join(names, ", "));
    return names[0];
  }
}

/// False if `value` is no literal that the option takes. The command line's choices stay.
bool apply_option(const std::string& name, const std::string& value, Options& options) {
  if (value == "None" || value == "False") return true;
  if (name == "out_dtype") {
    if (!options.out_dtype) options.out_dtype = parse_dtype(value.substr(value.rfind('.') + 1));
    return options.out_dtype.has_value();
  }
  if (name == "max_sms") {
    if (options.max_sms == 0) options.max_sms = static_cast<int>(parse_count(value).value_or(0));
    return options.max_sms != 0 || value == "0";
  }
  if (name == "backend") {
    const auto named = std::ranges::find(backend_names(), value, &std::pair<std::string, Backend>::first);
    if (options.backend == Backend::Auto && named != backend_names().end()) options.backend = named->second;
    return options.backend != Backend::Auto || value == "auto";
  }
  bool* const flag = name == "fast_accum" ? &options.fast_accum
                     : name == "tf32"     ? &options.tf32
                     : name == "tune"     ? &options.tune
                                          : nullptr;
  if (flag != nullptr && value == "True") *flag = true;
  return flag != nullptr && *flag;
}

}  // namespace

ProgramFile read_program(const std::string& word, const Options& options) {
  std::error_code ignored;
  const std::size_t colon = std::filesystem::exists(word, ignored) ? std::string::npos : word.rfind(':');
  const std::string path = word.substr(0, colon);
  ProgramFile file{path == "-" ? "/dev/stdin" : path, read_start(path), options};
  try {
    const std::string name = colon == std::string::npos ? implied_function(file.text, path) : word.substr(colon + 1);
    if (colon == std::string::npos && name.empty()) return file;
    if (file.text.size() > kMaxScriptBytes) refuse("it is longer than the limit of {} KiB", kMaxScriptBytes / 1024);
    PickedFunction picked = pick_function(file.text, name);
    file.text = std::move(picked.text);
    for (const auto& [option, value] : picked.options) {
      if (apply_option(option, value, file.options)) continue;
      refuse("cannot tell what {}={} means in the decorator of {}: write a literal there", option, value, name);
    }
  } catch (const InputError& error) {
    refuse("{}: {}", path, error.what());
  }
  return file;
}

const std::vector<std::pair<std::string, Backend>>& backend_names() {
  static const std::vector<std::pair<std::string, Backend>> names = {{"auto", Backend::Auto},
                                                                     {"hopper", Backend::Hopper},
                                                                     {"portable", Backend::Portable},
                                                                     {"cutlass", Backend::Cutlass},
                                                                     {"cpu", Backend::Cpu}};
  return names;
}

}  // namespace epifuse::cli
