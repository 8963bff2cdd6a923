#include "emit/cell_printer.h"

#include <fmt/args.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "ir/types.h"

namespace epifuse {
namespace {

/// The step by which `affine` walks the axis's inner number, if it walks all its digits evenly; else 0.
std::int64_t inner_step(const Body& body, const AxisLayout* axis, const Affine& affine) {
  if (axis == nullptr || axis->inner.empty()) return 0;
  const std::int64_t step = affine.step_of(axis->inner.back());
  std::int64_t span = axis->inner_count;
  for (const int digit : axis->inner) {
    span /= body.cells[digit].size;
    if (affine.step_of(digit) != step * span) return 0;
  }
  return step;
}

}  // namespace

std::string reducer_type(Reduction reduction, DType dtype) {
  if (reduction == Reduction::LogSumExp) return "LogSumExp";
  if (reduction == Reduction::SumExp) return "SumExp";
  const char* name = reduction == Reduction::Sum ? "SumOf" : reduction == Reduction::Max ? "MaxOf" : "MinOf";
  return fmt::format("{}<{}>", name, cuda_type(accumulator_type(dtype)));
}

CellPrinter::CellPrinter(const Plan& plan, const Body& body, Parameters& parameters, std::string prefix,
                         const GemmLayout* layout, std::size_t segment)
    : plan_(plan), body_(body), parameters_(parameters), prefix_(std::move(prefix)) {
  if (layout == nullptr) return;
  rows_ = &layout->rows;
  columns_ = &layout->columns[segment];
  traffic_ = &layout->traffic[segment];
}

std::string CellPrinter::name(CellId cell) const {
  return identifier(keeps_names_ ? body_.cells[cell].name : "", cell);
}

std::string CellPrinter::store_label(int store) const {
  return identifier(keeps_names_ ? body_.cells[body_.stores[store].value].name : "", store) + "_out";
}

std::string CellPrinter::digit(CellId cell) const {
  if (rows_ == nullptr) return cell == 0 ? "thread.element" : name(cell);
  const bool is_row = cell < std::ssize(rows_->outer) + std::ssize(rows_->inner);
  return fmt::format("{}.digit{}", is_row ? "row" : "column", cell);
}

std::vector<CellId> CellPrinter::variables(const Affine& affine) { return dependencies({.address = affine}); }

std::string CellPrinter::terms(const std::string& label, const Affine& affine, Steps steps) {
  std::vector<std::pair<std::string, std::int64_t>> products;
  Affine rest = affine;
  for (const auto& [axis, number] : {std::pair(rows_, "row.inner"), std::pair(columns_, "column.inner")}) {
    const std::int64_t step = inner_step(body_, axis, affine);
    if (step == 0) continue;
    products.emplace_back(number, step);
    for (const int inner : axis->inner) rest = rest + Affine::of(inner, -rest.step_of(inner));
  }
  for (const auto& [variable, step] : rest.terms) {
    products.emplace_back(body_.cells[variable].kind == CellKind::Digit ? digit(variable) : name(variable), step);
  }

  std::vector<std::string> addends;
  for (const auto& [factor, step] : products) {
    const std::string field = fmt::format("{}_step{}", field_name(label), addends.size());
    if (step == 1 && steps != Steps::Wide) {
      addends.push_back(steps == Steps::Narrow ? factor : fmt::format("i64({})", factor));
    } else {
      addends.push_back(factor + " * " +
                        (steps == Steps::Narrow ? parameters_.count(field, step) : parameters_.wide(field, step)));
    }
  }
  return addends.empty() ? "0" : fmt::format("{}", fmt::join(addends, " + "));
}

std::string CellPrinter::address(const std::string& label, Buffer buffer, DType dtype, const Affine& at, Steps steps) {
  const std::string base =
      parameters_.pointer(field_name(label), cuda_type(dtype), plan_.locate(buffer, dtype, at.offset));
  return at.terms.empty() ? base : fmt::format("{} + {}", base, terms(label, at, steps));
}

std::string CellPrinter::value(const std::string& label, const Affine& affine) {
  return fmt::format("{} + {}", parameters_.wide(field_name(label) + "_offset", affine.offset),
                     terms(label, affine, Steps::WideOrOne));
}

std::string CellPrinter::element(CellId load) {
  const Cell& cell = body_.cells[load];
  const Variation variation = traffic_ != nullptr ? traffic_->variation[load] : Variation{};
  const std::string at = address(name(load), cell.buffer, cell.stored, cell.address,
                                 variation.rows && variation.columns ? Steps::WideOrOne : Steps::Wide);
  return variation.columns ? fmt::format("load_if(column.valid, {})", at) : fmt::format("*({})", at);
}

std::string CellPrinter::stored_value(Code& code, CellId load) {
  print(code, variables(body_.cells[load].address));
  return element(load);
}

bool CellPrinter::is_wide(const Affine& index) const {
  std::int64_t greatest = index.offset;
  for (const AffineTerm& term : index.terms) greatest += term.step * (body_.cells[term.variable].size - 1);
  return greatest > std::numeric_limits<std::int32_t>::max();
}

std::string CellPrinter::index_expression(CellId id) {
  const Cell& cell = body_.cells[id];
  std::string whole = value(name(id), cell.address);
  if (cell.kind == CellKind::Position) return whole;
  const std::string field = field_name(name(id)) + "_bound";
  if (cell.kind == CellKind::Clamp) {
    return fmt::format("maximum(i64(0), minimum({}, {}))", whole, parameters_.wide(field, cell.size - 1));
  }
  const char symbol = cell.kind == CellKind::Quotient ? '/' : '%';
  if (is_wide(cell.address)) return fmt::format("({}) {} {}", whole, symbol, parameters_.wide(field, cell.divisor));
  return fmt::format("u32({}) {} {}", whole, symbol, parameters_.count(field, cell.divisor));
}

std::string CellPrinter::expression(CellId id, const Given& given) {
  const Cell& cell = body_.cells[id];
  std::vector<std::string> operands;
  operands.reserve(cell.operands.size());
  for (const CellId operand : cell.operands) operands.push_back(given.at(operand));
  switch (cell.kind) {
    case CellKind::Load:
      return fmt::format("widen({})", element(id));
    case CellKind::Pointwise:
      operands.resize(3);
      return fmt::format(fmt::runtime(info(cell.op).cuda), operands[0], operands[1], operands[2]);
    case CellKind::Cast:
      return fmt::format("{}<{}>({})", cell.stored == cell.dtype ? "convert" : "round_through", cuda_type(cell.stored),
                         operands[0]);
    case CellKind::Index: {
      const std::string label = field_name(name(id));
      const bool may_be_padding = traffic_ != nullptr && traffic_->variation[id].columns;
      return fmt::format("checked_index({}, {}, {})",
                         may_be_padding ? fmt::format("column.valid ? {} : 0", operands[0]) : operands[0],
                         parameters_.wide(label + "_least", cell.least), parameters_.wide(label + "_size", cell.size));
    }
    case CellKind::Window:
      if (operands.size() == 1) return operands[0];
      return fmt::format("reduce_all<{}>({})", reducer_type(cell.reduction, cell.dtype), fmt::join(operands, ", "));
    default:
      return index_expression(id);
  }
}

void CellPrinter::print_loop(Code& code, CellId id) {
  const Cell& loop = body_.cells[id];
  code.line("const {} {} = thread.reduce<{}>({}, [&](i64 {}) {{", cuda_type(loop.dtype), name(id),
            reducer_type(loop.reduction, loop.dtype),
            parameters_.wide(field_name(name(id)) + "_count", loop_count(plan_, loop)), name(loop.operands[0]));
  const std::string addend = print(code, {loop.operands[1]})[0];
  code.line("return {};", addend);
  code.line("}});");
}

std::vector<std::string> CellPrinter::print(Code& code, const std::vector<CellId>& roots, Given given) {
  const auto is_leaf = [&](CellId id) { return given.contains(id) || body_.cells[id].kind == CellKind::Loop; };
  for (const CellId id : cone_of(body_, roots, is_leaf)) {
    const Cell& cell = body_.cells[id];
    const auto known = given.find(id);
    if (cell.kind == CellKind::Digit) {
      given[id] = digit(id);
    } else if (cell.kind == CellKind::Constant) {
      given[id] = cuda_literal(cell.value, cell.dtype);
    } else if (cell.kind == CellKind::Number) {
      given[id] = parameters_.number(cell.index, cell.dtype);
    } else if (cell.kind == CellKind::Loop) {
      print_loop(code, id);
      given[id] = name(id);
    } else {
      code.line("const {} {} = {};", cuda_type(cell.dtype), name(id),
                known != given.end() ? known->second : expression(id, given));
      given[id] = name(id);
    }
  }
  std::vector<std::string> results;
  results.reserve(roots.size());
  for (const CellId root : roots) results.push_back(given.at(root));
  return results;
}

}  // namespace epifuse
