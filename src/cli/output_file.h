// Files that appear whole or not at all.
#pragma once

#include <filesystem>
#include <string_view>

namespace epifuse::cli {

/// Writes beside `path`, which `commit` then replaces. A pipe or device, such as /dev/stdout, is written directly.
class OutputFile {
 public:
  /// Makes missing folders. Throws an InputError if nothing can be written there.
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  /// Ends the writing, and throws if any of it failed. Closing several files before the first `commit` keeps a full
  /// disk from leaving a mix of old and new ones.
  void close();
  void commit();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  /// Empty when there is nothing to rename.
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

}  // namespace epifuse::cli
