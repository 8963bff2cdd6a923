#include "cli/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <deque>
#include <random>
#include <system_error>
#include <utility>

#include "cli/input_error.h"

namespace epifuse::cli {
namespace {

namespace fs = std::filesystem;

/// A write of this much is over soon enough for Ctrl-C to feel immediate.
constexpr std::size_t kMostBytesAtOnce = std::size_t{8} << 20;
constexpr mode_t kNewFileMode = 0666;

std::atomic<int> pending_signal = 0;

/// Puts off the signals that would end the process until the scope ends, so that destructors run first.
class DeferredSignals {
 public:
  DeferredSignals() {
    struct sigaction defer = {};
    defer.sa_handler = [](int signal) { pending_signal = signal; };
    for (std::size_t i = 0; i < kSignals.size(); ++i) {
      sigaction(kSignals[i], nullptr, &before_[i]);
      if (before_[i].sa_handler == SIG_DFL) sigaction(kSignals[i], &defer, nullptr);
    }
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    for (std::size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &before_[i], nullptr);
    if (const int signal = pending_signal.exchange(0)) std::raise(signal);
  }

  static void throw_if_pending() {
    if (pending_signal != 0) throw Error("interrupted");
  }

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGXFSZ};
  std::array<struct sigaction, kSignals.size()> before_{};
};

/// By device and inode, so through symbolic and hard links too.
bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code missing;
  return fs::is_regular_file(one, missing) && fs::equivalent(one, other, missing);
}

/// Where `path` will lead once its missing folders are made: new/../old.npy is old.npy.
fs::path eventual_target(const fs::path& path) {
  fs::path resolved;
  std::error_code ignored;
  for (const fs::path& part : fs::absolute(path)) resolved = fs::weakly_canonical(resolved / part, ignored);
  return resolved;
}

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (fs::is_directory(status) || !path_.has_filename()) refuse("cannot write {}: it is a folder", path_.string());
  // Replacing the file behind standard output would lose what a `>>` appends to.
  const bool is_standard_output = path_ == "/dev/stdout";
  is_direct_ = is_standard_output || fs::is_other(status);
  if (is_direct_) {
    descriptor_ = is_standard_output ? ::dup(STDOUT_FILENO) : ::open(path_.c_str(), O_WRONLY | O_CLOEXEC);
  } else if (!fs::exists(status)) {
    open_beside();
  } else if (::access(path_.c_str(), W_OK) == 0) {
    path_ = fs::canonical(path_);  // a link stays a link
    open_beside();
    if (descriptor_ >= 0) ::fchmod(descriptor_, static_cast<mode_t>(status.permissions()));
  }
  if (descriptor_ < 0) refuse("cannot write {}: {}", path_.string(), last_error());
}

OutputFile::~OutputFile() {
  ::close(descriptor_);
  if (!partial_.empty()) ::unlink(partial_.c_str());
}

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    DeferredSignals::throw_if_pending();
    const ssize_t written = ::write(descriptor_, bytes.data(), std::min(bytes.size(), kMostBytesAtOnce));
    if (written < 0 && errno != EINTR) fail();
    if (written > 0) bytes.remove_prefix(written);
  }
}

void OutputFile::flush() {
  if (!is_direct_ && ::fsync(descriptor_) != 0) fail();
}

void OutputFile::commit() {
  if (is_direct_) return;
  if (partial_.empty()) {
    const std::string nameless = fmt::format("/proc/self/fd/{}", descriptor_);
    const auto link_as = [&](const fs::path& name) {
      return ::linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    };
    if (link_as(path_)) return;
    // Only a rename replaces a file in one step.
    const fs::path name = partial_name();
    if (!link_as(name)) fail();
    partial_ = name;
  }
  if (::rename(partial_.c_str(), path_.c_str()) != 0) fail();
  partial_.clear();
}

void OutputFile::open_beside() {
  descriptor_ = ::open(fs::absolute(path_).parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, kNewFileMode);
  if (descriptor_ >= 0) return;
  partial_ = partial_name();
  descriptor_ = ::open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kNewFileMode);
}

fs::path OutputFile::partial_name() const {
  return path_.parent_path() / fmt::format("epifuse-{:08x}.partial", std::random_device()());
}

void OutputFile::fail() const { throw Error(fmt::format("cannot write {}: {}", path_.string(), last_error())); }

OutputFiles::OutputFiles(std::vector<fs::path> paths, const std::vector<fs::path>& inputs) : paths_(std::move(paths)) {
  for (const fs::path& path : paths_) {
    const fs::path target = eventual_target(path);
    for (const fs::path& input : inputs) {
      if (!is_same_file(input, target)) continue;
      refuse("writing {} would destroy {}, which this command reads: name another output", path.string(),
             input.string());
    }
  }
}

void OutputFiles::write(const std::function<void(std::size_t index, OutputFile& file)>& fill) const {
  const DeferredSignals deferred;
  std::deque<OutputFile> files;
  for (const fs::path& path : paths_) {
    std::error_code error;
    if (path.has_parent_path()) fs::create_directories(path.parent_path(), error);
    if (error) refuse("cannot make the folder {}: {}", path.parent_path().string(), error.message());
    OutputFile& file = files.emplace_back(path);
    fill(files.size() - 1, file);
    file.flush();
  }
  DeferredSignals::throw_if_pending();
  for (OutputFile& file : files) file.commit();
}

}  // namespace epifuse::cli
