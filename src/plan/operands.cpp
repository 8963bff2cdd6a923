#include "plan/operands.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "ir/types.h"

namespace epifuse {
namespace {

/// What one segment needs of an operand: all of A's rows, or the columns of B's taps.
struct Wanted {
  const Segment& segment;
  const AxisLayout& axis;
  std::vector<Affine> addresses;
};

/// A tensor that holds an operand, or a stretch of its K.
struct Stretch {
  Buffer buffer;
  DType dtype;
  std::int64_t first_k;
  std::int64_t k;
  std::int64_t k_stride;
};

Stretch stretch_of(const Product& product, Buffer::Kind kind) {
  if (kind == Buffer::Kind::B) return {{kind}, product.b.dtype, 0, product.k(), product.b.strides.rbegin()[1]};
  const bool is_tail = kind == Buffer::Kind::ATail && product.a_tail;
  const Tensor& a = is_tail ? *product.a_tail : product.a;
  return {{kind}, a.dtype, is_tail ? product.a.shape.back() : 0, a.shape.back(), a.strides.back()};
}

/// Where some rows or columns start in a stretch.
struct Source {
  Stretch stretch;
  Affine address;
};

bool are_numbered_alike(const BoxView& left, const BoxView& right) {
  return left.middle.position == right.middle.position && left.middle.box_divisor == right.middle.box_divisor &&
         left.outer == right.outer;
}

class OperandPlanner {
 public:
  OperandPlanner(const Problem& problem, DType dtype, std::vector<Temporary>& temporaries)
      : problem_(problem), dtype_(dtype), temporaries_(temporaries) {}

  OperandPlan plan(const Stretch& whole, const std::vector<Wanted>& wanted) {
    if (auto plan = in_place(whole, wanted, true)) return *plan;
    if (auto plan = bytes_of(dtype_) == 2 ? in_place(whole, wanted, false) : std::nullopt) return *plan;
    OperandPlan plan{dtype_};
    for (const Wanted& one : wanted) {
      plan.by_segment.emplace_back();
      for (const Affine& address : one.addresses) repack(one.segment, one.axis, {{whole, address}}, plan);
    }
    return plan;
  }

  OperandPlan plan_a_with_tail(const Gemm& lowered, const AxisLayout& rows, bool has_tma) {
    const Segment& segment = lowered.segments[0];
    const Source head{stretch_of(problem_.product, Buffer::Kind::A), lowered.a_address};
    const Source tail{stretch_of(problem_.product, Buffer::Kind::ATail), lowered.a_tail_address};
    std::optional<OperandPlan> first = in_place(head.stretch, {{segment, rows, {head.address}}}, true);
    const std::optional<OperandPlan> second = in_place(tail.stretch, {{segment, rows, {tail.address}}}, true);
    if (has_tma && first && second &&
        are_numbered_alike(first->by_segment[0].sources[0], second->by_segment[0].sources[0])) {
      first->tail = second->by_segment[0].sources[0];
      return *first;
    }
    OperandPlan plan{.dtype = dtype_, .by_segment = {{}}};
    repack(segment, rows, {head, tail}, plan);
    return plan;
  }

 private:
  /// Whether the taps are the even and the odd columns of contiguous stretches of the operand.
  static bool come_in_pairs(const Wanted& wanted) {
    const std::vector<Affine>& taps = wanted.addresses;
    for (std::size_t i = 0; i < taps.size(); i += 2) {
      if (i + 1 == taps.size() || taps[i] + 1 != taps[i + 1]) return false;
      if (coalesce(wanted.segment.digits, wanted.axis, taps[i]).stride != 2) return false;
    }
    return true;
  }

  [[nodiscard]] std::optional<OperandPlan> in_place(const Stretch& stretch, const std::vector<Wanted>& wanted,
                                                    bool is_k_major) const {
    if (stretch.dtype != dtype_ || stretch.k == 0) return std::nullopt;
    const BoxDim k{stretch.k > 1 ? stretch.k_stride : 0, stretch.k};
    OperandPlan plan{dtype_, is_k_major};
    for (const Wanted& one : wanted) {
      OperandSources own{{}, !is_k_major && come_in_pairs(one)};
      const int lanes = own.is_paired ? 2 : 1;
      for (std::size_t i = 0; i < one.addresses.size(); i += lanes) {
        const BoxDim dim = with_lanes(coalesce(one.segment.digits, one.axis, one.addresses[i]), lanes);
        own.sources.push_back(make_view(one.segment.digits, stretch.buffer, dtype_, one.addresses[i],
                                        is_k_major ? k : dim, is_k_major ? dim : k));
        if (dim.box_divisor % (is_k_major ? kFragmentSide : kMnMajorBoxSide) != 0) return std::nullopt;
        if (!is_tma_addressable(problem_, own.sources.back())) return std::nullopt;
      }
      const bool is_b = stretch.buffer.kind == Buffer::Kind::B;
      if (is_b && std::ssize(one.addresses) * tap_width_unit(one.segment, plan, own) > kWidestTile) return std::nullopt;
      plan.by_segment.push_back(std::move(own));
    }
    return plan;
  }

  /// Copies the sources side by side into one temporary, and adds that to the sources of the plan's last segment.
  void repack(const Segment& segment, const AxisLayout& axis, const std::vector<Source>& sources, OperandPlan& plan) {
    const std::vector<Digit>& digits = segment.digits;
    // Batches that broadcast are not copied. Digits along the tile are, even if their stride is 0.
    std::vector<int> along = sources[0].stretch.buffer.kind == Buffer::Kind::B ? axis.outer : std::vector<int>{};
    along.insert(along.end(), axis.inner.begin(), axis.inner.end());
    std::vector<int> order;
    for (int digit = 0; digit < std::ssize(digits); ++digit) {
      const bool varies =
          std::ranges::any_of(sources, [&](const Source& source) { return source.address.uses(digit); });
      if (varies && std::ranges::find(along, digit) == along.end()) order.push_back(digit);
    }
    order.insert(order.end(), along.begin(), along.end());

    Shape sizes;
    Affine row;
    for (const int digit : order) {
      sizes.push_back(digits[digit].size);
      row = row * digits[digit].size + Affine::of(digit);
    }
    const Buffer destination{Buffer::Kind::Workspace, static_cast<int>(temporaries_.size())};
    const std::int64_t pitch = repacked_pitch(problem_.product, dtype_);
    temporaries_.push_back({dtype_, element_count(sizes) * pitch});
    plan.by_segment.back().sources.push_back(make_view(digits, destination, dtype_, row * pitch,
                                                       {1, multiplied_k(problem_.product)},
                                                       coalesce(digits, axis, row * pitch)));
    for (const auto& [stretch, address] : sources) {
      Repack copy{{stretch.buffer, address.offset * bytes_of(stretch.dtype)},
                  destination,
                  sizes,
                  {},
                  stretch.k_stride,
                  stretch.first_k,
                  stretch.k};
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
  // Long rows start on a cache line, which TMA reads faster.
  const std::int64_t bytes = multiplied_k(product) * bytes_of(dtype);
  return round_up(bytes, bytes > 512 ? 128 : kAlignment) / bytes_of(dtype);
}

OperandPlan plan_a(const Problem& problem, const Gemm& lowered, const AxisLayout& rows, DType dtype, bool has_tma,
                   std::vector<Temporary>& temporaries) {
  OperandPlanner planner(problem, dtype, temporaries);
  if (problem.product.a_tail) return planner.plan_a_with_tail(lowered, rows, has_tma);
  return planner.plan(stretch_of(problem.product, Buffer::Kind::A), {{lowered.segments[0], rows, {lowered.a_address}}});
}

OperandPlan plan_b(const Problem& problem, const Gemm& lowered, const std::vector<AxisLayout>& columns, DType dtype,
                   std::vector<Temporary>& temporaries) {
  std::vector<Wanted> wanted;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    wanted.push_back({lowered.segments[i], columns[i], {}});
    for (const Affine& tap : lowered.segments[i].taps) {
      wanted.back().addresses.push_back(lowered.b_address + tap * problem.product.b.strides.back());
    }
  }
  return OperandPlanner(problem, dtype, temporaries).plan(stretch_of(problem.product, Buffer::Kind::B), wanted);
}

int tap_width_unit(const Segment& segment, const OperandPlan& b, const OperandSources& own) {
  // A lone source's last box may stick out past its columns.
  const bool is_free = b.is_k_major || (own.sources.size() == 1 && b.mn_dim(own.sources[0]).box_divisor == 0);
  return std::lcm(narrowest_tap(segment), is_free ? 1 : kMnMajorBoxSide / (own.is_paired ? 2 : 1));
}

BoxCut cut_boxes(const OperandPlan& operand, const OperandSources& own, int width, bool by_tma, bool is_shared) {
  const int source_mn = own.is_paired ? 2 * width : width;
  std::int64_t size = operand.is_k_major ? source_mn : round_up(source_mn, kMnMajorBoxSide);
  for (const BoxView& source : own.sources) size = std::gcd(size, operand.mn_dim(source).box_divisor);
  if (!operand.is_k_major && by_tma) size = kMnMajorBoxSide;
  if (operand.is_k_major && is_shared && std::ssize(own.sources) * (source_mn / size) % 2 != 0) size /= 2;
  return {static_cast<int>(size), static_cast<int>(ceil_div(source_mn, size))};
}

}  // namespace epifuse
