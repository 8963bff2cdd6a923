#include "runtime/nvrtc.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <mutex>

#include "epifuse/error.h"
#include "plan/gpu.h"
#include "runtime/digest.h"
#include "runtime/driver.h"
#include "runtime/environment.h"
#include "runtime/once.h"
#include "runtime/shared_library.h"

namespace epifuse::nvrtc {
namespace {

namespace fs = std::filesystem;

/// An opened library.
struct Api {
#define EPIFUSE_DECLARE(member, symbol, parameters) Result(*member) parameters = nullptr;  // NOLINT(*-parentheses)
  EPIFUSE_NVRTC_FUNCTIONS(EPIFUSE_DECLARE)
#undef EPIFUSE_DECLARE

  fs::path path;
  /// 12080 for 12.8.
  int release = 0;
  /// The compute capabilities that it compiles for.
  std::vector<int> capabilities;
};

struct Search {
  std::vector<Library> libraries;
  /// Of the first.
  std::string identity;
};

/// A search is kept until it fails a caller, so that an installation can be mended while the process lives.
struct LastSearch {
  std::mutex mutex;
  Search search;
};

/// Linkers put the build id near the start, so this is the same for every copy of one build.
std::string identity_of(const fs::path& path) {
  std::string head(std::size_t{64} << 10, '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), static_cast<std::streamsize>(head.size()));
  std::error_code ignored;
  return digest({head, std::to_string(fs::file_size(path, ignored))});
}

Search search() {
  auto& last = process_wide<LastSearch>();
  const std::lock_guard lock(last.mutex);
  if (last.search.libraries.empty()) {
    last.search.libraries = find_libraries();
    last.search.identity = identity_of(last.search.libraries.front().path);
  }
  return last.search;
}

/// `reasons` has a line for each library.
[[noreturn]] void reject_all(const std::vector<std::string>& reasons) {
  auto& last = process_wide<LastSearch>();
  const std::lock_guard lock(last.mutex);
  last.search = {};
  throw DeviceError(fmt::format("NVRTC cannot be used: {}. {}", fmt::join(reasons, "; "), how_to_install()));
}

/// Throws a DeviceError that says only why the library cannot serve.
Api open_api(const fs::path& path) {
  const SharedLibrary library(path);
  if (!library.is_open()) throw DeviceError(library.error());

  Api api{.path = path};
  const auto require = [&](const char* symbol, auto& function) {
    if (!library.find(symbol, function)) throw DeviceError(fmt::format("{} lacks {}", path.string(), symbol));
  };
  require("nvrtcVersion", api.version);
  int major = 0;
  int minor = 0;
  api.version(&major, &minor);
  api.release = major * 1000 + minor * 10;
  if (api.release < kOldestVersion) {
    throw DeviceError(fmt::format("{} is version {}, and epifuse needs {} or later", path.string(),
                                  cu::version_name(api.release), cu::version_name(kOldestVersion)));
  }
#define EPIFUSE_FIND(member, symbol, parameters) require(#symbol, api.member);
  EPIFUSE_NVRTC_FUNCTIONS(EPIFUSE_FIND)
#undef EPIFUSE_FIND
  int count = 0;
  api.arch_count(&count);
  api.capabilities.resize(count);
  api.archs(api.capabilities.data());

  // NVRTC opens its builtins by name alone, which finds a library that is already open.
  const std::string builtins = "libnvrtc-builtins.so." + cu::version_name(api.release);
  std::error_code ignored;
  for (const fs::path& beside : {path, fs::canonical(path, ignored)}) {
    if (SharedLibrary(beside.parent_path() / builtins).is_open()) break;
  }
  return api;
}

/// The best library that opens and knows `arch`, unless that is empty. The driver must be able to load its code, unless
/// `driver_version` is 0.
const Api& api_for(std::string_view arch, int driver_version = 0) {
  std::vector<std::string> reasons;
  for (const Library& library : search().libraries) {
    try {
      const Api& api =
          process_wide<OncePerKey<fs::path, Api>>().get(library.path, [&] { return open_api(library.path); });
      const std::string which = fmt::format("{} is version {}", api.path.string(), cu::version_name(api.release));
      if (library.is_too_new_for(driver_version)) {
        reasons.push_back(
            fmt::format("{}, whose code a driver for CUDA {} cannot load", which, cu::version_name(driver_version)));
      } else if (!arch.empty() && std::ranges::count(api.capabilities, capability_of(arch)) == 0) {
        reasons.push_back(fmt::format("{}, which does not know {} (it knows sm_{})", which, arch,
                                      fmt::join(api.capabilities, ", sm_")));
      } else {
        return api;
      }
    } catch (const DeviceError& error) {
      reasons.emplace_back(error.what());
    }
  }
  reject_all(reasons);
}

std::string fetch(Program program, decltype(Api::log_size) get_size, decltype(Api::log) get) {
  std::size_t size = 0;
  if (get_size(program, &size) != 0) return {};
  std::string bytes(size, '\0');
  return size > 0 && get(program, bytes.data()) == 0 ? bytes : std::string();
}

std::string without_terminator(std::string text) {
  text.resize(std::min(text.size(), text.find('\0')));
  return text;
}

}  // namespace

std::string identity() { return search().identity; }

fs::path library_path(std::string_view arch) { return api_for(arch).path; }

std::string version(std::string_view arch) { return cu::version_name(api_for(arch).release); }

void check_loadable(int driver_version) {
  if (search().libraries.front().is_too_new_for(driver_version)) api_for({}, driver_version);
}

std::vector<std::string> options_for(std::string_view arch) {
  std::vector<std::string> options = {fmt::format("-arch={}", arch), "-std=c++20", "--ptxas-options=-v"};
  // Else NVRTC takes a generic lambda for a host function, even inside a device function.
  options.emplace_back("-default-device");
  if (environment("EPIFUSE_WATCHDOG") == "1") options.emplace_back("-DEPIFUSE_WATCHDOG=1");
  return options;
}

CompiledCode compile(const std::string& source, std::string_view arch, CodeFormat format) {
  const Api& nvrtc = api_for(arch);
  const std::vector<std::string> options = options_for(arch);
  std::vector<const char*> flags;
  flags.reserve(options.size() + 1);
  for (const std::string& option : options) flags.push_back(option.c_str());
  if (nvrtc.release >= 12090) flags.push_back("--no-cache");

  Program program = nullptr;
  if (const Result result = nvrtc.create(&program, source.c_str(), "epifuse.cu", 0, nullptr, nullptr); result != 0) {
    throw DeviceError(fmt::format("NVRTC could not start a compilation (its error {}).", result));
  }
  const std::unique_ptr<Program, decltype(nvrtc.destroy)> owner(&program, nvrtc.destroy);
  const Result result = nvrtc.compile(program, static_cast<int>(flags.size()), flags.data());

  CompiledCode compiled{.log = without_terminator(fetch(program, nvrtc.log_size, nvrtc.log))};
  if (result == 0) {
    compiled.code = format == CodeFormat::Cubin ? fetch(program, nvrtc.cubin_size, nvrtc.cubin)
                                                : without_terminator(fetch(program, nvrtc.ptx_size, nvrtc.ptx));
  }
  if (compiled.code.empty()) {
    throw DeviceError(fmt::format(
        "NVRTC {} ({}) could not compile a kernel (its error {}). If the log does not point to an incomplete NVRTC, "
        "this is a bug in epifuse.\n{}",
        version(arch), nvrtc.path.string(), result, compiled.log));
  }
  return compiled;
}

}  // namespace epifuse::nvrtc
