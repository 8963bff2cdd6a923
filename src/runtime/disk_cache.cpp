// An entry is the file DIGEST.KIND, which holds three lines and then the contents:
//   the format; the digest of the file's name and of all that follows; the description.
#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <memory>

#include "epifuse/error.h"
#include "runtime/digest.h"
#include "runtime/environment.h"

namespace epifuse {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "epifuse cache 1\n";
constexpr std::size_t kHeaderBytes = kFormat.size() + kDigestLength + 1;
constexpr std::string_view kUnfinished = "unfinished";
constexpr std::chrono::hours kAbandonedAfter{1};
constexpr std::uint64_t kDefaultMegabytes = 1024;
constexpr std::uint64_t kLargestEntry = std::uint64_t{1} << 30;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

File adopt(int descriptor, const char* mode) {
  File file(descriptor >= 0 ? fdopen(descriptor, mode) : nullptr);
  if (!file && descriptor >= 0) close(descriptor);
  return file;
}

std::string header_for(const fs::path& path, std::string_view body) {
  return fmt::format("{}{}\n", kFormat, digest({path.filename().string(), body}));
}

/// A kernel is code, so it may come only from this user or from root.
bool is_trusted(const struct stat& status) {
  return S_ISREG(status.st_mode) && (status.st_uid == geteuid() || status.st_uid == 0) &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

struct Body {
  std::string description;
  std::string contents;
};

std::optional<Body> read_checked(const fs::path& path) {
  const File file = adopt(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "rb");
  struct stat status = {};
  if (!file || fstat(fileno(file.get()), &status) != 0 || !is_trusted(status)) return std::nullopt;
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size < kHeaderBytes || size > kLargestEntry) return std::nullopt;

  std::string bytes(size, '\0');
  if (std::fread(bytes.data(), 1, size, file.get()) != size) return std::nullopt;
  const std::string_view body = std::string_view(bytes).substr(kHeaderBytes);
  if (!bytes.starts_with(header_for(path, body))) return std::nullopt;
  const std::size_t end = body.find('\n');
  return Body{std::string(body.substr(0, end)), std::string(body.substr(end + 1))};
}

/// There is no fsync: an entry that a power cut spoils fails its hash.
void publish(const fs::path& path, std::string_view bytes) {
  std::string temporary = fmt::format("{}.XXXXXX.{}", path.string(), kUnfinished);
  const int descriptor = mkostemps(temporary.data(), static_cast<int>(kUnfinished.size()) + 1, O_CLOEXEC);
  if (descriptor < 0) return;
  File file = adopt(descriptor, "wb");
  const bool written = file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
                       std::fclose(file.release()) == 0;
  if (!written || std::rename(temporary.c_str(), path.c_str()) != 0) unlink(temporary.c_str());
}

bool is_entry_name(const std::string& name) {
  return name.find_first_not_of("0123456789abcdef") == kDigestLength && name[kDigestLength] == '.';
}

void make_private_folders(const fs::path& folder) {
  if (mkdir(folder.c_str(), S_IRWXU) == 0 || errno != ENOENT || !folder.has_relative_path()) return;
  make_private_folders(folder.parent_path());
  mkdir(folder.c_str(), S_IRWXU);
}

fs::path default_folder() {
  if (fs::path named = environment("EPIFUSE_CACHE_DIR"); !named.empty()) return named;
  if (const fs::path base = environment("XDG_CACHE_HOME"); base.is_absolute()) return base / "epifuse";
  if (const fs::path home = environment("HOME"); !home.empty()) return home / ".cache" / "epifuse";
  return {};
}

std::uint64_t default_bound() {
  const std::string text = environment("EPIFUSE_CACHE_MAX_MB");
  const std::optional<std::uint64_t> megabytes = text.empty() ? kDefaultMegabytes : parse_count(text);
  if (!megabytes) throw Error(fmt::format("EPIFUSE_CACHE_MAX_MB must be a whole number, not '{}'", text));
  return std::min(*megabytes, std::uint64_t{1} << 40) << 20;
}

}  // namespace

DiskCache DiskCache::from_environment() { return {default_folder(), default_bound()}; }

DiskCache::DiskCache(fs::path folder, std::uint64_t most_bytes) : folder_(std::move(folder)), most_bytes_(most_bytes) {}

std::optional<std::string> DiskCache::read(const CacheKey& key) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = path_of(key);
  std::optional<Body> body = read_checked(path);
  if (!body) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return std::move(body->contents);
}

void DiskCache::write(const CacheKey& key, std::string_view description, std::string_view contents) const {
  const fs::path path = path_of(key);
  const std::string body = fmt::format("{}\n{}", description.substr(0, description.find('\n')), contents);
  const std::uint64_t bytes = kHeaderBytes + body.size();
  if (bytes > std::min(most_bytes_, kLargestEntry) || !prepare_folder()) return;
  make_room(bytes);
  publish(path, header_for(path, body) + body);
}

std::vector<CacheEntry> DiskCache::list() const {
  std::vector<CacheEntry> entries = scan();
  for (CacheEntry& entry : entries) entry.description = read_checked(entry.path).value_or(Body()).description;
  return entries;
}

std::size_t DiskCache::clear() const {
  std::size_t removed = 0;
  for (const CacheEntry& entry : scan()) {
    std::error_code error;
    removed += fs::remove(entry.path, error) ? 1 : 0;
    if (error) throw Error(fmt::format("could not remove {}: {}", entry.path.string(), error.message()));
  }
  return removed;
}

fs::path DiskCache::path_of(const CacheKey& key) const { return entries_folder() / (key.digest + "." + key.kind); }

/// The folder that the user names may be anyone's, and keeps its mode. Ours is the one inside it.
bool DiskCache::prepare_folder() const {
  if (folder_.empty()) return false;
  const fs::path entries = entries_folder();
  make_private_folders(entries);
  struct stat status = {};
  if (lstat(entries.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) return false;
  return (status.st_mode & (S_IRWXG | S_IRWXO)) == 0 || chmod(entries.c_str(), status.st_mode & S_IRWXU) == 0;
}

std::vector<CacheEntry> DiskCache::scan() const {
  std::vector<CacheEntry> entries;
  if (folder_.empty()) return entries;
  std::error_code error;
  for (fs::directory_iterator at(entries_folder(), error), end; !error && at != end; at.increment(error)) {
    const fs::path& path = at->path();
    if (!is_entry_name(path.filename())) continue;
    std::error_code gone;
    CacheEntry entry{.path = path, .kind = path.extension().string().substr(1), .bytes = at->file_size(gone)};
    if (!gone) entry.last_used = at->last_write_time(gone);
    if (!gone) entries.push_back(std::move(entry));
  }
  std::sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) { return a.last_used > b.last_used; });
  return entries;
}

void DiskCache::make_room(std::uint64_t bytes) const {
  const auto abandoned_before = fs::file_time_type::clock::now() - kAbandonedAfter;
  for (const CacheEntry& entry : scan()) {
    const bool abandoned = entry.kind == kUnfinished && entry.last_used < abandoned_before;
    if (!abandoned) bytes += entry.bytes;
    if (abandoned || bytes > most_bytes_) unlink(entry.path.c_str());
  }
}

}  // namespace epifuse
