// Program text, and errors that point into it.
#pragma once

#include <string>
#include <string_view>

namespace epifuse {

/// Both count from 1; columns count characters, not bytes.
struct Location {
  int line = 1;
  int column = 1;
};

class Source {
 public:
  /// Drops a byte-order mark and makes every line end in "\n".
  explicit Source(std::string_view text);

  [[nodiscard]] const std::string& text() const { return text_; }

  /// A message that gives the reason, quotes the line, with a caret, and then says what to write instead.
  [[nodiscard]] std::string report(Location where, std::string_view reason, std::string_view remedy = {}) const;

  /// Throws a ProgramError with that report.
  [[noreturn]] void fail(Location where, std::string_view reason, std::string_view remedy = {}) const;

 private:
  std::string text_;
};

}  // namespace epifuse
