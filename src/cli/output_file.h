// The files that a command writes. They appear whole or not at all, and never in place of one that it reads.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

namespace epifuse::cli {

/// Has no name until `commit`, so that not even a killed process leaves it behind. On a file system that has no such
/// files it is named *.partial meanwhile. A pipe, a device or standard output is written directly.
class OutputFile {
 public:
  /// The folder must exist. Throws an InputError if nothing can be written there.
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);
  /// Throws if any of the writing failed.
  void flush();
  void commit();

 private:
  void open_beside();
  [[nodiscard]] std::filesystem::path partial_name() const;
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  /// Its name until `commit`, if it has one.
  std::filesystem::path partial_;
  int descriptor_ = -1;
  bool is_direct_ = false;
};

class OutputFiles {
 public:
  /// Throws an InputError if a path leads to one of `inputs`, by whatever links. It touches no file.
  OutputFiles(std::vector<std::filesystem::path> paths, const std::vector<std::filesystem::path>& inputs);

  [[nodiscard]] const std::vector<std::filesystem::path>& paths() const { return paths_; }

  /// Makes missing folders, and has `fill` write each file. None replaces an old one until all are written. A signal
  /// that ends the process, such as Ctrl-C, leaves either all the old files or all the new ones.
  void write(const std::function<void(std::size_t index, OutputFile& file)>& fill) const;

 private:
  std::vector<std::filesystem::path> paths_;
};

}  // namespace epifuse::cli
