#include "plan/operands.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "ir/types.h"

namespace epifuse {
namespace {

/// Lines that one segment needs: all of A's, or those of B's taps.
struct Wanted {
  const Segment& segment;
  const AxisLayout& axis;
  std::vector<Affine> addresses;
};

class OperandPlanner {
 public:
  OperandPlanner(const Problem& problem, Buffer::Kind kind, DType dtype)
      : problem_(problem),
        buffer_{kind},
        tensor_(kind == Buffer::Kind::A ? problem.product.a : problem.product.b),
        k_stride_(tensor_.strides[tensor_.strides.size() - (kind == Buffer::Kind::A ? 1 : 2)]),
        dtype_(dtype) {}

  OperandPlan plan(const std::vector<Wanted>& wanted, std::vector<Temporary>& temporaries) const {
    if (dtype_ == tensor_.dtype && problem_.product.k() > 0) {
      if (auto plan = in_place(wanted, true)) return *plan;
      if (auto plan = bytes_of(dtype_) == 2 ? in_place(wanted, false) : std::nullopt) return *plan;
    }
    OperandPlan plan{dtype_};
    for (const Wanted& lines : wanted) {
      plan.lines.emplace_back();
      for (const Affine& address : lines.addresses) repack(lines, address, plan, temporaries);
    }
    return plan;
  }

 private:
  /// Whether the taps are the even and the odd columns of runs of the operand.
  static bool come_in_pairs(const Wanted& wanted) {
    const std::vector<Affine>& taps = wanted.addresses;
    for (std::size_t i = 0; i < taps.size(); i += 2) {
      if (i + 1 == taps.size() || taps[i] + 1 != taps[i + 1]) return false;
      if (find_run(wanted.segment.digits, wanted.axis, taps[i]).stride != 2) return false;
    }
    return true;
  }

  [[nodiscard]] std::optional<OperandPlan> in_place(const std::vector<Wanted>& wanted, bool is_k_major) const {
    const Run k{problem_.product.k() > 1 ? k_stride_ : 0, problem_.product.k()};
    OperandPlan plan{dtype_, is_k_major};
    for (const Wanted& one : wanted) {
      OperandLines lines{{}, !is_k_major && come_in_pairs(one)};
      const int lanes = lines.is_paired ? 2 : 1;
      for (std::size_t i = 0; i < one.addresses.size(); i += lanes) {
        const Run run = with_lanes(find_run(one.segment.digits, one.axis, one.addresses[i]), lanes);
        lines.sources.push_back(make_view(one.segment.digits, buffer_, dtype_, one.addresses[i], is_k_major ? k : run,
                                          is_k_major ? run : k));
        if (run.granule % (is_k_major ? kFragmentSide : kMajorBoxLines) != 0) return std::nullopt;
        if (!is_tma_addressable(problem_, lines.sources.back())) return std::nullopt;
      }
      const bool is_b = buffer_.kind == Buffer::Kind::B;
      if (is_b && std::ssize(one.addresses) * tap_width_unit(one.segment, plan, lines) > kWidestTile)
        return std::nullopt;
      plan.lines.push_back(std::move(lines));
    }
    return plan;
  }

  void repack(const Wanted& wanted, const Affine& address, OperandPlan& plan,
              std::vector<Temporary>& temporaries) const {
    const std::vector<Digit>& digits = wanted.segment.digits;
    // Batches that broadcast are not copied. Digits along the tile are, even if their stride is 0.
    std::vector<int> along = buffer_.kind == Buffer::Kind::B ? wanted.axis.outer : std::vector<int>{};
    along.insert(along.end(), wanted.axis.inner.begin(), wanted.axis.inner.end());
    std::vector<int> order;
    for (const Term& term : address.terms) {
      if (std::ranges::find(along, term.variable) == along.end()) order.push_back(term.variable);
    }
    order.insert(order.end(), along.begin(), along.end());

    Repack copy{{buffer_, address.offset * bytes_of(tensor_.dtype)},
                {Buffer::Kind::Workspace, static_cast<int>(temporaries.size())},
                {},
                {},
                k_stride_};
    Affine line;
    for (const int digit : order) {
      copy.sizes.push_back(digits[digit].size);
      copy.strides.push_back(address.step_of(digit));
      line = line * digits[digit].size + Affine::of(digit);
    }
    const std::int64_t pitch = repacked_pitch(problem_.product, dtype_);
    temporaries.push_back({dtype_, element_count(copy.sizes) * pitch});
    plan.lines.back().sources.push_back(make_view(digits, copy.destination, dtype_, line * pitch,
                                                  {1, multiplied_k(problem_.product)},
                                                  find_run(digits, wanted.axis, line * pitch)));
    plan.repacks.push_back(std::move(copy));
  }

  const Problem& problem_;
  Buffer buffer_;
  const Tensor& tensor_;
  std::int64_t k_stride_;
  DType dtype_;
};

}  // namespace

std::int64_t multiplied_k(const Product& product) { return std::max<std::int64_t>(product.k(), 1); }

std::int64_t repacked_pitch(const Product& product, DType dtype) {
  // Long lines start on a cache line, which TMA reads faster.
  const std::int64_t bytes = multiplied_k(product) * bytes_of(dtype);
  return round_up(bytes, bytes > 512 ? 128 : kAlignment) / bytes_of(dtype);
}

OperandPlan plan_a(const Problem& problem, const Pass& pass, const AxisLayout& rows, DType dtype,
                   std::vector<Temporary>& temporaries) {
  return OperandPlanner(problem, Buffer::Kind::A, dtype)
      .plan({{pass.segments[0], rows, {pass.a_address}}}, temporaries);
}

OperandPlan plan_b(const Problem& problem, const Pass& pass, const std::vector<AxisLayout>& columns, DType dtype,
                   std::vector<Temporary>& temporaries) {
  std::vector<Wanted> wanted;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    wanted.push_back({pass.segments[i], columns[i], {}});
    for (const Affine& tap : pass.segments[i].taps) {
      wanted.back().addresses.push_back(pass.b_address + tap * problem.product.b.strides.back());
    }
  }
  return OperandPlanner(problem, Buffer::Kind::B, dtype).plan(wanted, temporaries);
}

int tap_width_unit(const Segment& segment, const OperandPlan& b, const OperandLines& lines) {
  // A lone source's last box may stick out past its columns.
  const bool is_free = b.is_k_major || (lines.sources.size() == 1 && b.line_run(lines.sources[0]).granule == 0);
  return std::lcm(narrowest_tap(segment), is_free ? 1 : kMajorBoxLines / (lines.is_paired ? 2 : 1));
}

BoxCut cut_boxes(const OperandPlan& operand, const OperandLines& lines, int width, bool by_tma, bool is_shared) {
  const int source_lines = lines.is_paired ? 2 * width : width;
  std::int64_t size = operand.is_k_major ? source_lines : round_up(source_lines, kMajorBoxLines);
  for (const BoxView& source : lines.sources) size = std::gcd(size, operand.line_run(source).granule);
  if (!operand.is_k_major && by_tma) size = kMajorBoxLines;
  if (operand.is_k_major && is_shared && std::ssize(lines.sources) * (source_lines / size) % 2 != 0) size /= 2;
  return {static_cast<int>(size), static_cast<int>(ceil_div(source_lines, size))};
}

}  // namespace epifuse
