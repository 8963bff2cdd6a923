// Prints cells as straight-line code: one typed temporary for each.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "emit/parameters.h"
#include "plan/plan.h"

namespace epifuse {

/// Cells that are not computed in a stretch of code, and the expressions that stand for them there.
using Given = std::map<CellId, std::string>;

/// How an Affine's steps are passed.
enum class Steps : std::uint8_t {
  Wide,       ///< all at run time, so that no stride can change the text
  WideOrOne,  ///< but for a step of 1, where the code is much the better for knowing it
  Narrow,     ///< likewise, and in 32 bits
};

class CellPrinter {
 public:
  /// `prefix` sets this body's fields apart from the others'. In a segment of `layout`, digits are fields of `row` and
  /// `column`.
  CellPrinter(const Plan& plan, const Body& body, Parameters& parameters, std::string prefix,
              const GemmLayout* layout = nullptr, std::size_t segment = 0);

  /// Declares what `roots` need, and returns their expressions.
  std::vector<std::string> print(Code& code, const std::vector<CellId>& roots, Given given = {});

  /// Leaves the user's names out from now on, so that bodies that differ only in those give the same text.
  void drop_names() { keeps_names_ = false; }
  [[nodiscard]] std::string name(CellId cell) const;
  /// What the fields of a store are named after.
  [[nodiscard]] std::string store_label(int store) const;
  /// The sum of the terms, without the offset. Its fields are named after `label`.
  std::string terms(const std::string& label, const Affine& affine, Steps steps);
  /// The address of an element, as an expression.
  std::string address(const std::string& label, Buffer buffer, DType dtype, const Affine& at, Steps steps);
  /// A Load's element, as it is stored. Declares what its address needs.
  std::string stored_value(Code& code, CellId load);
  /// The variables of an Affine, as roots to print.
  static std::vector<CellId> variables(const Affine& affine);

  [[nodiscard]] std::string field_name(const std::string& label) const { return prefix_ + label; }

 private:
  [[nodiscard]] std::string digit(CellId cell) const;
  [[nodiscard]] bool is_wide(const Affine& index) const;
  std::string value(const std::string& label, const Affine& affine);
  std::string element(CellId load);
  std::string index_expression(CellId id);
  std::string expression(CellId id, const Given& given);
  void print_loop(Code& code, CellId id);

  const Plan& plan_;
  const Body& body_;
  Parameters& parameters_;
  std::string prefix_;
  bool keeps_names_ = true;
  /// Null in a sweep.
  const AxisLayout* rows_ = nullptr;
  const AxisLayout* columns_ = nullptr;
  const Traffic* traffic_ = nullptr;
};

/// The type in kernels/reduce.cuh.
std::string reducer_type(Reduction reduction, DType dtype);

}  // namespace epifuse
