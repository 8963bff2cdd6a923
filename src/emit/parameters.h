// A kernel's `Params` struct. A printer asks for a field wherever the code needs a run-time value, so the text and the
// launch description cannot disagree.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "emit/code.h"
#include "emit/executable.h"

namespace epifuse {

/// Each adder returns the expression for its field. Asking again for a name gives the same field.
class Parameters {
 public:
  std::string count(const std::string& name, std::int64_t value);
  std::string wide(const std::string& name, std::int64_t value);
  std::string pointer(const std::string& name, std::string_view pointee, const Address& address);
  std::string map(const std::string& name, const TensorMapSpec& spec);
  std::string number(int index, DType dtype);

  /// Declares the struct, and describes it in `launch`.
  void finish(Code& code, KernelLaunch& launch) const;

 private:
  struct Field {
    std::string type;
    int bytes;
    KernelParameter parameter;
  };

  std::string add(Field field);

  std::vector<Field> fields_;
  std::map<std::string, std::size_t> by_name_;
};

}  // namespace epifuse
