#include "runtime/nvrtc.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <mutex>
#include <optional>
#include <sstream>

#include "epifuse/error.h"
#include "runtime/digest.h"
#include "runtime/driver.h"
#include "runtime/environment.h"
#include "runtime/once.h"
#include "runtime/shared_library.h"

namespace epifuse {
namespace {

namespace fs = std::filesystem;

constexpr std::array kMajorVersions = {13, 12};
constexpr std::string_view kHowToInstall =
    "Install it with `pip install nvidia-cuda-nvrtc` (nvidia-cuda-nvrtc-cu12 for a CUDA 12 driver), set CUDA_HOME to a "
    "CUDA toolkit, or set EPIFUSE_NVRTC to the library's path.";

struct AddedFolders {
  std::mutex mutex;
  std::vector<fs::path> paths;
};

std::vector<fs::path> search_folders() {
  auto& added = process_wide<AddedFolders>();
  const std::lock_guard lock(added.mutex);
  std::vector<fs::path> folders = added.paths;
  for (const fs::path toolkit : {environment("CUDA_HOME"), environment("CUDA_PATH"), std::string("/usr/local/cuda")}) {
    if (!toolkit.empty()) folders.insert(folders.end(), {toolkit / "lib64", toolkit / "lib"});
  }
  std::istringstream loader_path(environment("LD_LIBRARY_PATH"));
  for (std::string folder; std::getline(loader_path, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  return folders;
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

/// The first NVRTC whose major version is at most `newest`. Only the last resort, the loader, opens a library.
std::optional<fs::path> search(int newest) {
  std::vector<std::string> names;
  for (const int major : kMajorVersions) {
    if (major <= newest) names.push_back(fmt::format("libnvrtc.so.{}", major));
  }
  for (const fs::path& folder : search_folders()) {
    for (const std::string& name : names) {
      if (is_file(folder / name)) return folder / name;
    }
  }
  for (const std::string& name : names) {
    if (const SharedLibrary library(name); library.is_open()) return library.path();
  }
  return std::nullopt;
}

fs::path locate() {
  if (std::string named = environment("EPIFUSE_NVRTC"); !named.empty()) {
    if (is_file(named)) return named;
    const SharedLibrary library(named);
    if (library.is_open()) return library.path();
    throw DeviceError(fmt::format("NVRTC was not found at EPIFUSE_NVRTC ({}). {}", library.error(), kHowToInstall));
  }
  // A driver cannot load the cubins of a later major version, but such an NVRTC still serves to emit code.
  for (const int newest : {cu::installed_version() / 1000, kMajorVersions.front()}) {
    if (const std::optional<fs::path> path = search(newest)) return *path;
  }
  throw DeviceError(fmt::format("NVRTC, which compiles the kernels, was not found. {}", kHowToInstall));
}

struct Api {
#define EPIFUSE_DECLARE(member, symbol, parameters) \
  nvrtc::Result(*member) parameters = nullptr;  // NOLINT(*-parentheses)
  using Program = nvrtc::Program;
  EPIFUSE_NVRTC_FUNCTIONS(EPIFUSE_DECLARE)
#undef EPIFUSE_DECLARE

  int major = 0;
  int minor = 0;
};

/// A path that has served. Until one has, every call searches again, so that an installation can be mended.
struct Chosen {
  std::mutex mutex;
  std::optional<fs::path> path;
  std::string identity;
};

/// Linkers put the build id near the start, so this is the same for every copy of one build.
std::string identity_of(const fs::path& path) {
  std::string head(std::size_t{64} << 10, '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), static_cast<std::streamsize>(head.size()));
  std::error_code ignored;
  return digest({head, std::to_string(fs::file_size(path, ignored))});
}

std::pair<fs::path, std::string> chosen_library() {
  auto& chosen = process_wide<Chosen>();
  const std::lock_guard lock(chosen.mutex);
  if (!chosen.path) {
    chosen.path = fs::absolute(locate());
    chosen.identity = identity_of(*chosen.path);
  }
  return {*chosen.path, chosen.identity};
}

[[noreturn]] void reject_library(std::string_view reason) {
  auto& chosen = process_wide<Chosen>();
  const std::lock_guard lock(chosen.mutex);
  chosen.path.reset();
  throw DeviceError(fmt::format("NVRTC cannot be used: {}. {}", reason, kHowToInstall));
}

Api open_api() {
  const fs::path path = nvrtc::library_path();
  const SharedLibrary library(path);
  if (!library.is_open()) reject_library(library.error());

  Api api;
  const auto require = [&](const char* symbol, auto& function) {
    if (!library.find(symbol, function)) reject_library(fmt::format("{} lacks {}", path.string(), symbol));
  };
#define EPIFUSE_FIND(member, symbol, parameters) require(#symbol, api.member);
  EPIFUSE_NVRTC_FUNCTIONS(EPIFUSE_FIND)
#undef EPIFUSE_FIND

  api.version(&api.major, &api.minor);
  if (api.major * 1000 + api.minor * 10 < cu::kOldestVersion) {
    reject_library(fmt::format("{} is version {}.{}, and epifuse needs {}", path.string(), api.major, api.minor,
                               cu::version_name(cu::kOldestVersion)));
  }
  // NVRTC opens its builtins by name alone, which finds a library that is already open.
  const std::string builtins = fmt::format("libnvrtc-builtins.so.{}.{}", api.major, api.minor);
  std::error_code ignored;
  for (const fs::path& beside : {path, fs::canonical(path, ignored)}) {
    if (SharedLibrary(beside.parent_path() / builtins).is_open()) break;
  }
  return api;
}

const Api& api() { return process_wide<Once<Api>>().get(open_api); }

std::string fetch(nvrtc::Program program, decltype(Api::log_size) get_size, decltype(Api::log) get) {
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

void add_nvrtc_folder(const fs::path& folder) {
  auto& added = process_wide<AddedFolders>();
  const std::lock_guard lock(added.mutex);
  added.paths.push_back(folder);
}

namespace nvrtc {

fs::path library_path() { return chosen_library().first; }

std::string identity() { return chosen_library().second; }

std::string version() { return fmt::format("{}.{}", api().major, api().minor); }

std::vector<std::string> options_for(std::string_view arch) {
  std::vector<std::string> options = {fmt::format("-arch={}", arch), "-std=c++20", "--ptxas-options=-v"};
  // Else NVRTC takes a generic lambda for a host function, even inside a device function.
  options.emplace_back("-default-device");
  if (environment("EPIFUSE_WATCHDOG") == "1") options.emplace_back("-DEPIFUSE_WATCHDOG=1");
  return options;
}

CompiledCode compile(const std::string& source, const std::vector<std::string>& options, CodeFormat format) {
  const Api& nvrtc = api();
  std::vector<const char*> flags;
  flags.reserve(options.size() + 1);
  for (const std::string& option : options) flags.push_back(option.c_str());
  if (std::pair(nvrtc.major, nvrtc.minor) >= std::pair(12, 9)) flags.push_back("--no-cache");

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
        "NVRTC {} ({}) could not compile a kernel (its error {}). If the log does not point to an incomplete NVRTC, or "
        "to one that is older than the GPU, this is a bug in epifuse.\n{}",
        version(), library_path().string(), result, compiled.log));
  }
  return compiled;
}

}  // namespace nvrtc
}  // namespace epifuse
