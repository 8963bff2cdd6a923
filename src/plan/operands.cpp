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

/// A tensor that holds an operand, or a stretch of its K.
struct Part {
  Buffer buffer;
  DType dtype;
  std::int64_t first_k;
  std::int64_t k;
  std::int64_t k_stride;
};

Part part_of(const Product& product, Buffer::Kind kind) {
  if (kind == Buffer::Kind::B) return {{kind}, product.b.dtype, 0, product.k(), product.b.strides.rbegin()[1]};
  const bool is_tail = kind == Buffer::Kind::ATail && product.a_tail;
  const Tensor& a = is_tail ? *product.a_tail : product.a;
  return {{kind}, a.dtype, is_tail ? product.a.shape.back() : 0, a.shape.back(), a.strides.back()};
}

/// Where some lines start in a part.
struct Source {
  Part part;
  Affine address;
};

bool are_numbered_alike(const BoxView& left, const BoxView& right) {
  return left.lines.position == right.lines.position && left.lines.granule == right.lines.granule &&
         left.outer == right.outer;
}

class OperandPlanner {
 public:
  OperandPlanner(const Problem& problem, DType dtype, std::vector<Temporary>& temporaries)
      : problem_(problem), dtype_(dtype), temporaries_(temporaries) {}

  OperandPlan plan(const Part& whole, const std::vector<Wanted>& wanted) {
    if (auto plan = in_place(whole, wanted, true)) return *plan;
    if (auto plan = bytes_of(dtype_) == 2 ? in_place(whole, wanted, false) : std::nullopt) return *plan;
    OperandPlan plan{dtype_};
    for (const Wanted& lines : wanted) {
      plan.lines.emplace_back();
      for (const Affine& address : lines.addresses) repack(lines.segment, lines.axis, {{whole, address}}, plan);
    }
    return plan;
  }

  OperandPlan plan_a_with_tail(const Pass& pass, const AxisLayout& rows, bool has_tma) {
    const Segment& segment = pass.segments[0];
    const Source head{part_of(problem_.product, Buffer::Kind::A), pass.a_address};
    const Source tail{part_of(problem_.product, Buffer::Kind::ATail), pass.a_tail_address};
    std::optional<OperandPlan> first = in_place(head.part, {{segment, rows, {head.address}}}, true);
    const std::optional<OperandPlan> second = in_place(tail.part, {{segment, rows, {tail.address}}}, true);
    if (has_tma && first && second && are_numbered_alike(first->lines[0].sources[0], second->lines[0].sources[0])) {
      first->tail = second->lines[0].sources[0];
      return *first;
    }
    OperandPlan plan{.dtype = dtype_, .lines = {{}}};
    repack(segment, rows, {head, tail}, plan);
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

  [[nodiscard]] std::optional<OperandPlan> in_place(const Part& part, const std::vector<Wanted>& wanted,
                                                    bool is_k_major) const {
    if (part.dtype != dtype_ || part.k == 0) return std::nullopt;
    const Run k{part.k > 1 ? part.k_stride : 0, part.k};
    OperandPlan plan{dtype_, is_k_major};
    for (const Wanted& one : wanted) {
      OperandLines lines{{}, !is_k_major && come_in_pairs(one)};
      const int lanes = lines.is_paired ? 2 : 1;
      for (std::size_t i = 0; i < one.addresses.size(); i += lanes) {
        const Run run = with_lanes(find_run(one.segment.digits, one.axis, one.addresses[i]), lanes);
        lines.sources.push_back(make_view(one.segment.digits, part.buffer, dtype_, one.addresses[i],
                                          is_k_major ? k : run, is_k_major ? run : k));
        if (run.granule % (is_k_major ? kFragmentSide : kMajorBoxLines) != 0) return std::nullopt;
        if (!is_tma_addressable(problem_, lines.sources.back())) return std::nullopt;
      }
      const bool is_b = part.buffer.kind == Buffer::Kind::B;
      if (is_b && std::ssize(one.addresses) * tap_width_unit(one.segment, plan, lines) > kWidestTile)
        return std::nullopt;
      plan.lines.push_back(std::move(lines));
    }
    return plan;
  }

  /// Copies the sources side by side into one temporary, and adds that to the plan's last lines.
  void repack(const Segment& segment, const AxisLayout& axis, const std::vector<Source>& sources, OperandPlan& plan) {
    const std::vector<Digit>& digits = segment.digits;
    // Batches that broadcast are not copied. Digits along the tile are, even if their stride is 0.
    std::vector<int> along = sources[0].part.buffer.kind == Buffer::Kind::B ? axis.outer : std::vector<int>{};
    along.insert(along.end(), axis.inner.begin(), axis.inner.end());
    std::vector<int> order;
    for (int digit = 0; digit < std::ssize(digits); ++digit) {
      const bool varies =
          std::ranges::any_of(sources, [&](const Source& source) { return source.address.uses(digit); });
      if (varies && std::ranges::find(along, digit) == along.end()) order.push_back(digit);
    }
    order.insert(order.end(), along.begin(), along.end());

    Shape sizes;
    Affine line;
    for (const int digit : order) {
      sizes.push_back(digits[digit].size);
      line = line * digits[digit].size + Affine::of(digit);
    }
    const Buffer destination{Buffer::Kind::Workspace, static_cast<int>(temporaries_.size())};
    const std::int64_t pitch = repacked_pitch(problem_.product, dtype_);
    temporaries_.push_back({dtype_, element_count(sizes) * pitch});
    plan.lines.back().sources.push_back(make_view(digits, destination, dtype_, line * pitch,
                                                  {1, multiplied_k(problem_.product)},
                                                  find_run(digits, axis, line * pitch)));
    for (const auto& [part, address] : sources) {
      Repack copy{{part.buffer, address.offset * bytes_of(part.dtype)},
                  destination,
                  sizes,
                  {},
                  part.k_stride,
                  part.first_k,
                  part.k};
      for (const int digit : order) copy.strides.push_back(address.step_of(digit));
      plan.repacks.push_back(std::move(copy));
    }
  }

  const Problem& problem_;
  DType dtype_;
  std::vector<Temporary>& temporaries_;
};

}  // namespace

std::int64_t multiplied_k(const Product& product) { return std::max<std::int64_t>(product.k(), 1); }

std::int64_t repacked_pitch(const Product& product, DType dtype) {
  // Long lines start on a cache line, which TMA reads faster.
  const std::int64_t bytes = multiplied_k(product) * bytes_of(dtype);
  return round_up(bytes, bytes > 512 ? 128 : kAlignment) / bytes_of(dtype);
}

OperandPlan plan_a(const Problem& problem, const Pass& pass, const AxisLayout& rows, DType dtype, bool has_tma,
                   std::vector<Temporary>& temporaries) {
  OperandPlanner planner(problem, dtype, temporaries);
  if (problem.product.a_tail) return planner.plan_a_with_tail(pass, rows, has_tma);
  return planner.plan(part_of(problem.product, Buffer::Kind::A), {{pass.segments[0], rows, {pass.a_address}}});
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
  return OperandPlanner(problem, dtype, temporaries).plan(part_of(problem.product, Buffer::Kind::B), wanted);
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
