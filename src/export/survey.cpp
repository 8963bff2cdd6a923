#include "export/survey.h"

#include <fmt/core.h>

#include <algorithm>
#include <exception>
#include <mutex>

#include "api/operands.h"
#include "cpu/parallel.h"
#include "export/launch_sketch.h"
#include "ir/types.h"
#include "runtime/choice.h"
#include "runtime/tuning_record.h"

namespace epifuse::aot {
namespace {

constexpr std::int64_t kMostRowCounts = std::int64_t{1} << 17;
constexpr std::int64_t kRowLimit = std::int64_t{1} << 31;
constexpr std::size_t kMostKernels = 128;

void check_range(const RowRange& range) {
  if (range.low < 1 || range.high < range.low || range.high >= kRowLimit || range.step < 1) {
    throw OperandError(fmt::format("the range of M is {}:{}:{}, but needs 1 <= LOW <= HIGH < 2^31 and a positive STEP",
                                   range.low, range.high, range.step));
  }
  if (range.count() > kMostRowCounts) {
    throw OperandError(
        fmt::format("the range of M holds {} values, and the limit is {}: give a narrower one, or a step",
                    range.count(), kMostRowCounts));
  }
}

/// The positions in the range, split where the bucket of M changes.
std::vector<std::pair<std::int64_t, std::int64_t>> buckets_of(const RowRange& range) {
  std::vector<std::pair<std::int64_t, std::int64_t>> buckets;
  for (std::int64_t row = 0; row < range.count(); ++row) {
    if (row == 0 || size_bucket(range.at(row)) != size_bucket(range.at(row - 1))) buckets.emplace_back(row, row);
    ++buckets.back().second;
  }
  return buckets;
}

/// Whether one C signature serves both.
bool same_interface(const Problem& first, const Problem& second) {
  const auto alike = [](const Tensor& a, const Tensor& b) {
    return a.dtype == b.dtype && a.shape.size() == b.shape.size();
  };
  return std::ranges::equal(first.outputs, second.outputs, alike) &&
         first.graph.numbers.pinned == second.graph.numbers.pinned;
}

std::int64_t bytes_in(const Tensor& tensor) { return element_count(tensor.shape) * bytes_of(tensor.dtype); }

std::int64_t replaceable_slots(const Compiler& compiler, int output) {
  const Problem& problem = compiler.problem();
  const Tensor& written = problem.outputs[output];
  std::int64_t slots = 0;
  for (int input = 0; input < problem.inputs.size(); ++input) {
    const auto* read = std::get_if<Tensor>(&problem.inputs[input]);
    if (read != nullptr && bytes_of(read->dtype) == bytes_of(written.dtype) && bytes_in(*read) == bytes_in(written) &&
        compiler.can_run_in_place(input, output)) {
      slots |= std::int64_t{1} << slot_of({Buffer::Kind::Input, input}, problem);
    }
  }
  return slots;
}

void describe_buffers(const Compiler& compiler, const Executable& executable, PlannedRows& planned) {
  const Problem& problem = compiler.problem();
  for (const Input& input : problem.inputs) {
    const auto* tensor = std::get_if<Tensor>(&input);
    planned.bytes.push_back(tensor != nullptr ? bytes_in(*tensor) : 0);
  }
  planned.may_be.resize(planned.bytes.size());
  for (int output = 0; output < problem.outputs.size(); ++output) {
    planned.bytes.push_back(bytes_in(problem.outputs[output]));
    planned.may_be.push_back(replaceable_slots(compiler, output));
  }
  planned.bytes.push_back(executable.workspace_bytes);
  planned.may_be.push_back(0);
}

class Surveyor {
 public:
  Surveyor(const Function& function, const ExportRequest& request)
      : function_(function),
        request_(request),
        example_(
            std::make_shared<const Problem>(make_problem(function, request.options, bind(function, request.example)))),
        scaling_(function, *example_, request.following) {
    const std::int64_t rows = scaling_.example_rows();
    result_.range = request.range.value_or(RowRange{1, rows, 1});
    if (rows == 0 || (rows == 1 && result_.range.high > 1)) {
      throw OperandError(fmt::format(
          "with M = {} the operands cannot show which dims grow with M: give an example with more rows", rows));
    }
    check_range(result_.range);
    result_.example = example_;
  }

  Survey run() && {
    const auto buckets = buckets_of(result_.range);
    cpu::parallel_for(std::ssize(buckets), 1, [&](std::int64_t index, std::int64_t) {
      const auto [begin, end] = buckets[buckets.size() - 1 - index];  // the widest first
      plan_bucket(begin, end);
    });
    const bool only_the_example =
        result_.rows.size() == 1 && result_.range.at(result_.rows[0].row) == scaling_.example_rows();
    if (result_.rows.empty() || (only_the_example && request_.range && request_.range->count() > 1)) {
      throw OperandError(
          fmt::format("the operands fit the program at no other M from {} to {}: are the right dims following M?\n{}",
                      result_.range.low, result_.range.high, refusal_));
    }
    put_in_order();
    return std::move(result_);
  }

 private:
  /// Every M of a bucket takes the configuration of the largest, which bounds the number of kernels.
  void plan_bucket(std::int64_t begin, std::int64_t end) {
    std::string label;
    for (std::int64_t row = end; row-- > begin;) {
      const std::optional<Operands> operands = scaling_.at(result_.range.at(row));
      const std::optional<Compiler> compiler = operands ? compile(*operands) : std::nullopt;
      if (!compiler) continue;
      const std::vector<std::string> offered = compiler->configurations(request_.gpu);
      if (label.empty()) label = settled_label(*compiler, request_.gpu).value_or("");
      if (label.empty()) label = offered[0];
      const Executable executable =
          compiler->build(request_.gpu, std::ranges::count(offered, label) > 0 ? label : offered[0]);
      PlannedRows planned{.row = row};
      describe_buffers(*compiler, executable, planned);
      record(std::move(planned), sketch_launches(compiler->problem(), executable), executable);
    }
  }

  std::optional<Compiler> compile(const Operands& operands) {
    try {
      Problem problem = make_problem(function_, request_.options, operands);
      if (std::ranges::count(problem.graph.nodes, NodeKind::Scatter, &Node::kind) > 0) {
        throw OperandError("index_copy() writes over an input, which an exported function does not");
      }
      if (same_interface(problem, *result_.example)) return Compiler(std::move(problem), request_.options);
    } catch (const Error& error) {
      const std::lock_guard lock(mutex_);
      refusal_ = error.what();
    }
    return std::nullopt;
  }

  void record(PlannedRows planned, Sketch sketch, const Executable& executable) {
    const std::lock_guard lock(mutex_);
    const auto [variant, is_new] = variant_ids_.try_emplace(sketch.text, result_.variants.size());
    if (is_new) {
      result_.variants.push_back({executable.label, sketch.text});
      for (const KernelLaunch& launch : executable.launches) {
        if (launch.blocks > 0) result_.kernels.try_emplace(kernel_symbol(launch), launch);
      }
    }
    if (result_.kernels.size() > kMostKernels) {
      throw OperandError(
          fmt::format("the range of M needs more than {} kernels: give a narrower one, or a step", kMostKernels));
    }
    planned.variant = variant->second;
    planned.integers = std::move(sketch.integers);
    result_.rows.push_back(std::move(planned));
  }

  /// So that the files do not depend on which thread came first.
  void put_in_order() {
    std::ranges::sort(result_.rows, {}, &PlannedRows::row);
    std::map<std::size_t, std::size_t> new_ids;
    std::vector<Variant> variants;
    for (PlannedRows& planned : result_.rows) {
      const auto [entry, is_new] = new_ids.try_emplace(planned.variant, variants.size());
      if (is_new) variants.push_back(std::move(result_.variants[planned.variant]));
      planned.variant = entry->second;
    }
    result_.variants = std::move(variants);
    for (const PlannedRows* planned : {&result_.rows.front(), &result_.rows.back()}) {
      const std::int64_t m = result_.range.at(planned->row);
      if (m == scaling_.example_rows()) continue;
      result_.other = std::make_shared<const Problem>(make_problem(function_, request_.options, *scaling_.at(m)));
    }
  }

  const Function& function_;
  const ExportRequest& request_;
  std::shared_ptr<const Problem> example_;
  RowScaling scaling_;

  std::mutex mutex_;
  Survey result_;
  std::map<std::string, std::size_t> variant_ids_;
  std::string refusal_;
};

}  // namespace

Survey survey(const Function& function, const ExportRequest& request) { return Surveyor(function, request).run(); }

}  // namespace epifuse::aot
