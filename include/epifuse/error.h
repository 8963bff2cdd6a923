// The errors that epifuse throws. Anything else that escapes it is a bug in epifuse.
#pragma once

#include <stdexcept>
#include <string>

namespace epifuse {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The program is wrong, or cannot run as one GEMM pass. `what()` shows the line, a caret and the remedy.
class ProgramError : public Error {
 public:
  ProgramError(const std::string& message, int line, int column) : Error(message), line_(line), column_(column) {}

  /// Both count from 1.
  [[nodiscard]] int line() const { return line_; }
  [[nodiscard]] int column() const { return column_; }

 private:
  int line_;
  int column_;
};

/// An operand does not fit the program. `what()` names it, with the shapes and types seen.
class OperandError : public Error {
 public:
  using Error::Error;
};

/// The GPU, its driver or a compiler is missing or has failed. `what()` says what to do.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace epifuse
