// What outlives the process: kernels and tuning records. Any number of processes may share the folder with no locks,
// since an entry appears by a rename and carries its own hash. Whatever goes wrong here only loses the caching.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace epifuse {

struct CacheKey {
  /// A lower-case word, which becomes the file's extension: "kernel", "tuning".
  std::string kind;
  /// The `digest` of all that the entry depends on.
  std::string digest;
};

struct CacheEntry {
  std::filesystem::path path;
  std::string kind;
  /// Empty if the entry is damaged, unfinished or of another format.
  std::string description;
  std::uint64_t bytes = 0;
  std::filesystem::file_time_type last_used;
};

class DiskCache {
 public:
  /// `EPIFUSE_CACHE_DIR`, or else epifuse/ in the user's cache folder, bounded by `EPIFUSE_CACHE_MAX_MB`.
  static DiskCache from_environment();

  /// An empty `folder` keeps nothing.
  DiskCache(std::filesystem::path folder, std::uint64_t most_bytes);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::uint64_t most_bytes() const { return most_bytes_; }

  /// Nothing unless the entry is whole, and no other user could have written it.
  [[nodiscard]] std::optional<std::string> read(const CacheKey& key) const;
  /// Drops the entries used longest ago to make room. `description` is for listings.
  void write(const CacheKey& key, std::string_view description, std::string_view contents) const;

  /// The most recently used first.
  [[nodiscard]] std::vector<CacheEntry> list() const;
  /// Removes every entry and no other file, and returns how many. Throws an Error if one cannot be removed.
  std::size_t clear() const;  // NOLINT(modernize-use-nodiscard)

 private:
  [[nodiscard]] std::filesystem::path entries_folder() const { return folder_ / "entries"; }
  [[nodiscard]] std::filesystem::path path_of(const CacheKey& key) const;
  [[nodiscard]] bool prepare_folder() const;
  [[nodiscard]] std::vector<CacheEntry> scan() const;
  void make_room(std::uint64_t bytes) const;

  std::filesystem::path folder_;
  std::uint64_t most_bytes_;
};

}  // namespace epifuse
