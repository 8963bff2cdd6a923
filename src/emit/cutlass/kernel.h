// A problem as a CUTLASS kernel for sm_90a.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "emit/cutlass/config.h"
#include "emit/cutlass/epilogue.h"
#include "emit/cutlass/routes.h"
#include "emit/explain.h"

namespace epifuse::evt {

constexpr std::string_view kDefaultSymbol = "epifuse_gemm";

class Kernel {
 public:
  /// `parameters` names the problem's inputs. Throws a ProgramError or OperandError for what CUTLASS cannot express.
  Kernel(const Problem& problem, std::span<const std::string> parameters, const Config& config);

  [[nodiscard]] const Epilogue& epilogue() const { return epilogue_; }
  [[nodiscard]] const Config& config() const { return config_; }

  /// A whole .cu file, which holds no size, stride or argument's value. `symbol`, a C identifier, names its entry.
  [[nodiscard]] std::string source(std::string_view symbol = kDefaultSymbol) const;
  /// The visitors' types and arguments with what they need, for a kernel that exists already.
  [[nodiscard]] std::string visitors(std::string_view symbol = kDefaultSymbol) const;
  /// A comment with the entry's arguments at the problem's own layouts. `numbers` is the graph's, evaluated.
  [[nodiscard]] std::string example(std::span<const Number> numbers, std::string_view symbol = kDefaultSymbol) const;
  /// The configuration, and how each tensor moves.
  [[nodiscard]] std::string explain(ExplainFormat format) const;

 private:
  /// `layout` is a format string that names the parts it wants, in its order.
  [[nodiscard]] std::string print(std::string_view layout, std::string_view symbol) const;
  [[nodiscard]] std::string preamble(std::string_view symbol) const;
  [[nodiscard]] std::string completed_arguments(std::string_view symbol) const;

  Epilogue epilogue_;
  Config config_;
  Routes routes_;
};

}  // namespace epifuse::evt
