#include "runtime/nvrtc_search.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <sstream>
#include <tuple>

#include "epifuse/error.h"
#include "runtime/driver.h"
#include "runtime/environment.h"
#include "runtime/once.h"
#include "runtime/shared_library.h"

namespace epifuse {
namespace {

namespace fs = std::filesystem;
using nvrtc::Library;

/// CUDA 11's is looked for only to be refused by name.
constexpr std::array kFileNames = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"};
constexpr int kLargestMinor = 20;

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

/// A toolkit links libnvrtc.so.12 to libnvrtc.so.12.8.93. A wheel does not, but has libnvrtc-builtins.so.12.8 beside
/// it.
Library library_at(const fs::path& path) {
  constexpr std::string_view kStem = "libnvrtc.so.";
  Library library{fs::absolute(path)};
  const fs::path real = fs::weakly_canonical(path);
  const std::string name = real.filename();
  if (!name.starts_with(kStem)) return library;

  std::istringstream numbers(name.substr(kStem.size()));
  const auto next_number = [&]() -> std::optional<int> {
    std::string digits;
    std::getline(numbers, digits, '.');
    return parse_count(digits);
  };
  library.major = next_number();
  library.minor = next_number();
  for (int minor = kLargestMinor; minor >= 0 && library.major && !library.minor; --minor) {
    if (is_file(real.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", *library.major, minor))) {
      library.minor = minor;
    }
  }
  return library;
}

Library named_library(const std::string& name) {
  if (is_file(name)) return library_at(name);
  const SharedLibrary opened(name);
  if (opened.is_open()) return library_at(opened.path());
  throw DeviceError(
      fmt::format("NVRTC was not found at EPIFUSE_NVRTC ({}). {}", opened.error(), nvrtc::how_to_install()));
}

}  // namespace

void add_nvrtc_folder(const fs::path& folder) {
  auto& added = process_wide<AddedFolders>();
  const std::lock_guard lock(added.mutex);
  added.paths.push_back(folder);
}

namespace nvrtc {

bool Library::is_too_old() const {
  return major && *major * 1000 + minor.value_or(kLargestMinor) * 10 < kOldestVersion;
}

bool Library::is_too_new_for(int driver_version) const { return driver_version > 0 && major > driver_version / 1000; }

std::vector<Library> find_libraries() {
  if (const std::string named = environment("EPIFUSE_NVRTC"); !named.empty()) return {named_library(named)};

  std::vector<Library> libraries;
  const auto add = [&](const fs::path& path) {
    const auto is_same = [&](const Library& known) { return fs::equivalent(known.path, path); };
    if (is_file(path) && std::ranges::none_of(libraries, is_same)) libraries.push_back(library_at(path));
  };
  for (const fs::path& folder : search_folders()) {
    for (const char* name : kFileNames) add(folder / name);
  }
  const int driver = cu::installed_version();
  const auto serves = [&](const Library& library) { return !library.is_too_old() && !library.is_too_new_for(driver); };
  // The loader tells what else it knows only by opening it, so it is the last resort.
  for (const char* name : kFileNames) {
    if (std::ranges::none_of(libraries, serves)) add(SharedLibrary(name).path());
  }
  if (libraries.empty()) {
    throw DeviceError(fmt::format("NVRTC, which compiles the kernels, was not found. {}", how_to_install()));
  }
  std::ranges::stable_sort(libraries, std::greater(), [&](const Library& library) {
    return std::tuple(!library.is_too_old(), !library.is_too_new_for(driver), library.major, library.minor);
  });
  return libraries;
}

std::string how_to_install() {
  return fmt::format(
      "Install it with `pip install --upgrade nvidia-cuda-nvrtc{}`, set CUDA_HOME to a CUDA toolkit, or set "
      "EPIFUSE_NVRTC to the library's path.",
      cu::installed_version() / 1000 == 12 ? "-cu12" : "");
}

}  // namespace nvrtc
}  // namespace epifuse
