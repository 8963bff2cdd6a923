// A library that is opened at run time.
#pragma once

#include <filesystem>
#include <string>

namespace epifuse {

/// It is never closed: CUDA's libraries start threads and register exit handlers that outlive any owner.
class SharedLibrary {
 public:
  /// `name` is a path, or a file name for the loader to find.
  explicit SharedLibrary(const std::string& name);

  [[nodiscard]] bool is_open() const { return handle_ != nullptr; }
  /// The loader's reason, if it is not open.
  [[nodiscard]] const std::string& error() const { return error_; }
  /// Where the loader found it.
  [[nodiscard]] std::filesystem::path path() const;

  /// Points `function` at `symbol`, and says whether there is one.
  template <class Function>
  bool find(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
    return function != nullptr;
  }

 private:
  [[nodiscard]] void* address_of(const char* symbol) const;

  void* handle_;
  std::string error_;
};

}  // namespace epifuse
