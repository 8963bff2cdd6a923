#include "plan/short_kernel_cost.h"

#include <algorithm>
#include <cmath>

#include "ir/types.h"
#include "plan/cost.h"

namespace epifuse {
namespace {

// All in nanoseconds, fitted to bench/configurations.py's timings on an H100.

/// From the end of the kernel before to the start of the one after, if there were no work.
constexpr double kLaunch = 1200;
constexpr double kPerRepackedByte = 1 / 2500.0;
/// Sweeps read partials a sector at a time.
constexpr double kPerSweptByte = 1 / 1800.0;
constexpr double kPerByteInARun = 1 / 2600.0;
/// For one instruction of one thread, on one SM.
constexpr double kPerInstruction = 1 / 160.0;
/// A sweep's thread has eight addends in flight, and waits this long for them.
constexpr double kPerRoundOfLoads = 900;
constexpr double kAddendsInARound = 8;
/// A block of a repack moves its square in this time, however idle memory is.
constexpr double kPerSquare = 1900;
constexpr double kSquareElements = 64 * 64;

// Instructions.
constexpr int kSweepPreamble = 40;
constexpr int kDivision = 20;
constexpr int kAccess = 6;
/// An access that takes a sector of its own for each thread.
constexpr int kScatteredAccess = 60;

constexpr double kBlockThreads = 256;

/// Where SMs are to stay free, the others get one block each.
double resident_blocks(const Analysis& analysis) { return analysis.sms * (analysis.leaves_sms_free() ? 1 : 8); }

struct SweepWork {
  double bytes = 0;
  double instructions = 0;
  /// The rounds of loads of all blocks, and of the slowest.
  double rounds = 0;
  double longest_rounds = 0;
};

class SweepCounter {
 public:
  SweepCounter(const Plan& plan, const Sweep& sweep)
      : cells_(sweep.body.cells),
        elements_(real(sweep.elements)),
        run_length_(std::ssize(sweep.body.stores)),
        counts_(cells_.size(), 1) {
    for (const Cell& cell : cells_) {
      if (cell.kind == CellKind::Loop) counts_[cell.operands[0]] = real(loop_count(plan, cell));
    }
    const double helpers = sweep_helpers(plan, sweep);
    double rounds = 1;
    for (CellId id = 0; id < std::ssize(cells_); ++id) {
      if (cells_[id].kind == CellKind::Loop) {
        rounds += std::ceil(counts_[cells_[id].operands[0]] / helpers / kAddendsInARound);
      } else {
        add_cell(id);
      }
    }
    for (const Store& store : sweep.body.stores) add_access(store.address, store.dtype, elements_);
    if (run_length_ > 1) work_.bytes *= kPerByteInARun / kPerSweptByte;
    work_.instructions += kSweepPreamble * elements_ * helpers;
    work_.rounds = rounds * std::ceil(elements_ * helpers / kBlockThreads);
    work_.longest_rounds = rounds;
  }

  [[nodiscard]] const SweepWork& work() const { return work_; }

 private:
  void add_cell(CellId id) {
    const Cell& cell = cells_[id];
    for (const CellId source : dependencies(cell)) counts_[id] = std::max(counts_[id], counts_[source]);
    const double evaluations = elements_ * counts_[id];
    if (cell.kind == CellKind::Load) add_access(cell.address, cell.stored, evaluations);
    if (cell.kind == CellKind::Pointwise) work_.instructions += evaluations * info(cell.op).cost;
    if (cell.kind == CellKind::Quotient || cell.kind == CellKind::Remainder)
      work_.instructions += evaluations * kDivision;
  }

  /// An element that is read again comes from a cache.
  void add_access(const Affine& address, DType dtype, double evaluations) {
    double distinct = 1;
    bool is_coalesced = address.terms.empty();
    for (const auto& [variable, step] : address.terms) {
      const bool is_loop_digit = variable > 0 && cells_[variable].kind == CellKind::Digit;
      distinct *= is_loop_digit ? counts_[variable] : real(cells_[variable].size);
      is_coalesced = is_coalesced || (step > 0 && step <= run_length_ && !is_loop_digit);
    }
    work_.bytes += std::min(distinct, evaluations) * bytes_of(dtype);
    work_.instructions += evaluations * (is_coalesced ? kAccess : kScatteredAccess);
  }

  const std::vector<Cell>& cells_;
  double elements_;
  /// The neighbours that one thread computes.
  std::int64_t run_length_;
  /// How often each cell is computed for one element.
  std::vector<double> counts_;
  SweepWork work_;
};

}  // namespace

double sweep_nanoseconds(const Plan& plan, const std::vector<Sweep>& sweeps) {
  SweepWork all;
  for (const Sweep& sweep : sweeps) {
    const SweepWork work = SweepCounter(plan, sweep).work();
    all = {all.bytes + work.bytes, all.instructions + work.instructions, all.rounds + work.rounds,
           std::max(all.longest_rounds, work.longest_rounds)};
  }
  const double rounds = std::max(all.longest_rounds, all.rounds / resident_blocks(*plan.analysis));
  return kLaunch + std::max({all.bytes * kPerSweptByte, all.instructions * kPerInstruction / plan.analysis->sms,
                             rounds * kPerRoundOfLoads});
}

double repack_nanoseconds(const Analysis& analysis, const OperandPlan& operand) {
  double bytes = 0;
  double squares = 0;
  for (const Repack& repack : operand.repacks) {
    const double elements = real(element_count(repack.sizes) * repack.pitch);
    // Elements are read one at a time, so those of one byte move no faster than those of two.
    bytes += elements * std::max(4, bytes_of(repack.source_type) + bytes_of(operand.dtype));
    squares += elements / kSquareElements;
  }
  return kLaunch + std::max(bytes * kPerRepackedByte, std::max(1.0, squares / resident_blocks(analysis)) * kPerSquare);
}

}  // namespace epifuse
