#include "runtime/nvcc.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <sstream>
#include <vector>

#include "epifuse/error.h"
#include "runtime/digest.h"
#include "runtime/disk_cache.h"
#include "runtime/environment.h"
#include "runtime/once.h"

namespace epifuse {
namespace {

namespace fs = std::filesystem;

/// Hidden symbols keep two kernels' libraries from sharing the statics of CUTLASS's templates.
constexpr std::array kFlags = {"-std=c++17",
                               "-O3",
                               "-DNDEBUG",
                               "--expt-relaxed-constexpr",
                               "-gencode=arch=compute_90a,code=sm_90a",
                               "-shared",
                               "-Xcompiler=-fPIC,-fvisibility=hidden"};

struct AddedHeaderFolders {
  std::mutex mutex;
  std::vector<fs::path> paths;
};

[[noreturn]] void fail(std::string_view action, int error) {
  throw DeviceError(fmt::format("could not {}: {}", action, std::generic_category().message(error)));
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    const std::string base = environment("TMPDIR");
    std::string name = (base.empty() ? "/tmp" : base) + "/epifuse-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail("make a folder for nvcc in TMPDIR", errno);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] std::string file(const char* name) const { return path_ / name; }

 private:
  fs::path path_;
};

std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(bytes).str();
}

/// Gives all that the command printed. Throws a DeviceError with the start of that if the command fails.
std::string run(std::vector<std::string> command, const TemporaryFolder& folder) {
  constexpr std::size_t kLongestLog = 4000;
  const std::string log = folder.file("log");
  std::vector<char*> words(command.size() + 1);
  for (std::size_t at = 0; at < command.size(); ++at) words[at] = command[at].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("start " + command[0], error);

  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status != 0) {
    throw DeviceError(fmt::format("`{}` failed:\n{}", fmt::join(command, " "), read_file(log).substr(0, kLongestLog)));
  }
  return read_file(log);
}

}  // namespace

void add_cutlass_folder(const fs::path& folder) {
  auto& added = process_wide<AddedHeaderFolders>();
  const std::scoped_lock lock(added.mutex);
  added.paths.push_back(folder);
}

fs::path find_cutlass_headers() {
  const fs::path named = environment("CUTLASS_PATH");
  std::vector<fs::path> folders = {named / "include", named};
  if (named.empty()) {
    auto& added = process_wide<AddedHeaderFolders>();
    const std::scoped_lock lock(added.mutex);
    folders = added.paths;
    if (const fs::path conda = environment("CONDA_PREFIX"); !conda.empty()) folders.push_back(conda / "include");
    folders.insert(folders.end(), {"/usr/local/include", "/usr/include"});
  }
  for (const fs::path& folder : folders) {
    if (access((folder / "cutlass/cutlass.h").c_str(), R_OK) == 0) return fs::absolute(folder);
  }
  throw DeviceError(fmt::format(
      "CUTLASS's headers were not found{}. Get them with `pip install --no-deps nvidia-cutlass`, or set CUTLASS_PATH "
      "to a checkout of CUTLASS. Only the cutlass back end needs them.",
      named.empty() ? "" : fmt::format(" at CUTLASS_PATH ({})", named.string())));
}

fs::path find_nvcc() {
  std::vector<fs::path> folders;
  for (const fs::path toolkit : {environment("CUDA_HOME"), environment("CUDA_PATH")}) {
    if (!toolkit.empty()) folders.push_back(toolkit / "bin");
  }
  std::istringstream search_path(environment("PATH") + ":/usr/local/cuda/bin");
  for (std::string folder; std::getline(search_path, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  for (const fs::path& folder : folders) {
    if (access((folder / "nvcc").c_str(), X_OK) == 0) return folder / "nvcc";
  }
  throw DeviceError(
      "nvcc was not found. Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME. Only the cutlass back end "
      "needs it.");
}

std::string build_cutlass_library(const std::string& source) {
  const fs::path headers = find_cutlass_headers();
  const fs::path nvcc = find_nvcc();
  const TemporaryFolder folder;
  const CacheKey key{"cutlass", digest({source, fmt::to_string(fmt::join(kFlags, " ")),
                                        run({nvcc, "--version"}, folder), read_file(headers / "cutlass/version.h")})};
  const DiskCache cache = DiskCache::from_environment();
  if (std::optional<std::string> library = cache.read(key)) return std::move(*library);

  const std::string input = folder.file("kernel.cu");
  const std::string output = folder.file("kernel.so");
  if (!(std::ofstream(input) << source << std::flush)) fail("write " + input, errno);
  std::vector<std::string> command = {nvcc, "-I", headers, input, "-o", output};
  command.insert(command.end(), kFlags.begin(), kFlags.end());
  const std::string log = run(command, folder);
  std::string library = read_file(output);
  if (library.empty()) throw DeviceError("nvcc wrote no library:\n" + log);
  cache.write(key, "a CUTLASS kernel for sm_90a", library);
  return library;
}

}  // namespace epifuse
