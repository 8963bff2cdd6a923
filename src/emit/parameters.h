// A kernel's `Params` struct. A printer asks for a field wherever the code needs a run-time value, so the text and the
// launch description cannot disagree.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "emit/code.h"
#include "emit/executable.h"

namespace epifuse {

/// Each adder returns the expression for its field. Asking again for a name gives the same field.
class Parameters {
 public:
  /// `owner` is the expression for the struct.
  explicit Parameters(std::string owner = "p") : owner_(std::move(owner)) {}

  std::string count(const std::string& name, std::int64_t value);
  std::string wide(const std::string& name, std::int64_t value);
  std::string pointer(const std::string& name, std::string_view pointee, const Address& address);
  std::string map(const std::string& name, const TensorMapSpec& spec);
  std::string number(int index, DType dtype);

  [[nodiscard]] bool has_fields_of(const Parameters& other) const;
  /// An array of structs of a new `type`, whose `elements` all have the same fields.
  void array(const std::string& name, const std::string& type, const std::vector<Parameters>& elements);

  /// Declares the struct, and describes it in `launch`.
  void finish(Code& code, KernelLaunch& launch) const;

 private:
  struct Field {
    std::string declaration;
    int alignment = 1;
    /// A multiple of the alignment.
    int bytes = 0;
    /// With offsets from the field's start.
    std::vector<KernelParameter> values;
  };

  std::string add(std::string_view type, int bytes, KernelParameter parameter);
  /// All the fields as one, whose declaration is the struct's.
  [[nodiscard]] Field as_struct(std::string_view type) const;

  std::string owner_;
  std::vector<Field> fields_;
  std::set<std::string> names_;
  std::map<int, std::size_t> numbers_;
};

}  // namespace epifuse
