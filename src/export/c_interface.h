// The names that an export declares, and its header.
#pragma once

#include <string>
#include <vector>

#include "export/survey.h"

namespace epifuse::aot {

struct CParameter {
  std::string type;
  /// Made of ASCII letters, digits and underscores, whatever the user's name holds.
  std::string name;
  /// Where the value goes in an efx_call: "pointers[3]".
  std::string field;
  /// For the header's comment: "bfloat16 [M, 4096]".
  std::string description;
};

class CInterface {
 public:
  CInterface(const Function& function, const ExportRequest& request, const Survey& survey);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// The name in capitals, which begins the constants.
  [[nodiscard]] std::string prefix() const;
  /// Those between `m` and `workspace`.
  [[nodiscard]] const std::vector<CParameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::string signature() const;
  [[nodiscard]] std::string header(bool needs_libm) const;

 private:
  const Survey& survey_;
  std::string name_;
  std::string arch_;
  std::vector<CParameter> parameters_;
};

}  // namespace epifuse::aot
