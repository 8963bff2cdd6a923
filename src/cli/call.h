// A program and its operands, as most subcommands take them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "api/operands.h"
#include "cli/operand.h"
#include "cli/program_file.h"
#include "cpu/array.h"
#include "epifuse/program.h"
#include "ir/problem.h"

namespace epifuse::cli {

/// The words of the command line.
struct Request {
  /// As `read_program` takes it.
  std::string program;
  /// A and B if the program has `accum`, and then each is NAME=OPERAND.
  std::vector<std::string> operands;
  Options options;
  std::uint64_t seed = 0;
};

/// Arguments on the host, with the memory that they point to.
struct HostArguments {
  Arguments arguments;
  std::vector<cpu::Array> memory;
};

class Call {
 public:
  /// Reads the program and the operands' headers, and throws whatever is wrong with them. It reads and makes no data.
  explicit Call(const Request& request);

  [[nodiscard]] const std::string& text() const { return file_.text; }
  [[nodiscard]] const Options& options() const { return file_.options; }
  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const std::vector<OutputType>& outputs() const { return outputs_; }
  /// The arguments with null pointers, on the GPU unless the back end is the CPU.
  [[nodiscard]] Arguments layouts() const;
  [[nodiscard]] Operands bind(const Arguments& arguments) const;
  [[nodiscard]] Problem problem(const Arguments& arguments) const;

  /// Every file that the command reads.
  [[nodiscard]] std::vector<std::filesystem::path> input_paths() const;
  [[nodiscard]] HostArguments load() const;

 private:
  ProgramFile file_;
  Program program_;
  /// A and B if the program has `accum`, and then one for each parameter.
  std::vector<Operand> operands_;
  std::vector<OutputType> outputs_;
};

/// A and B if there are any, and the inputs that are tensors.
std::vector<Tensor*> tensors_of(Arguments& arguments);

/// The size of a tensor with no gaps, which every operand and output of a command is.
std::size_t bytes_in(const Tensor& dense);

}  // namespace epifuse::cli
