#include "plan/operands.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "epifuse/error.h"
#include "ir/types.h"

namespace epifuse {
namespace {

/// Where A's rows, or a tap's columns, start in a factor. A block with no B in a stretch has no address: its sums are
/// dropped, so one column of another block's B stands in.
struct Origin {
  const Factor* factor;
  std::optional<Affine> address;
};

/// What one segment needs of an operand.
struct Wanted {
  const Segment& segment;
  const AxisLayout& axis;
  std::vector<std::vector<Origin>> by_stretch;
};

std::int64_t repacked_pitch(std::int64_t k, DType dtype) {
  // Long rows start on a cache line, which TMA reads faster.
  const std::int64_t bytes = multiplied_k(k) * bytes_of(dtype);
  return round_up(bytes, bytes > 512 ? 128 : kAlignment) / bytes_of(dtype);
}

class OperandPlanner {
 public:
  OperandPlanner(const Problem& problem, bool is_b, DType dtype, std::vector<Temporary>& temporaries)
      : problem_(problem), is_b_(is_b), dtype_(dtype), temporaries_(temporaries) {}

  /// All of an operand's sources share a majorness. Unless all can be read in place, it is K-major.
  OperandPlan plan(const std::vector<Wanted>& wanted) {
    // Groups start anywhere, and a box only on 16 bytes, so their axis cannot be the contiguous one.
    const Ragged ragged = problem_.product.ragged;
    const bool may_be_mn_major = bytes_of(dtype_) == 2 && (is_b_ || ragged != Ragged::Rows);
    if (auto plan = ragged != Ragged::K ? all_in_place(wanted, true) : std::nullopt) return *plan;
    if (auto plan = may_be_mn_major ? all_in_place(wanted, false) : std::nullopt) return *plan;
    if (ragged == Ragged::K) {
      throw OperandError(
          fmt::format("on a GPU, groups of K need operands of float16, bfloat16 or float8, and at most four "
                      "products that meet in an element, but this is {}",
                      describe(problem_.product)));
    }
    OperandPlan plan{dtype_};
    for (const Wanted& one : wanted) {
      OperandSources& own = plan.by_segment.emplace_back();
      for (const std::vector<Origin>& origins : one.by_stretch) {
        std::vector<BoxView>& sources = own.by_stretch.emplace_back();
        for (const Origin& origin : origins) {
          const std::optional<BoxView> view = in_place(one, origin, true, 1);
          sources.push_back(view ? *view : repack(one, origin, plan.repacks));
        }
      }
    }
    return plan;
  }

  /// For what the main loop reads by plain loads, and so in either majorness whatever its type.
  [[nodiscard]] std::optional<OperandPlan> plan_in_place(const std::vector<Wanted>& wanted) const {
    const std::optional<OperandPlan> plan = all_in_place(wanted, true);
    return plan ? plan : all_in_place(wanted, false);
  }

 private:
  [[nodiscard]] BoxDim k_dim(const Factor& factor) const {
    const int back = is_b_ ? 2 : 1;
    const std::int64_t k = factor.shape.end()[-back];
    return {k > 1 ? factor.strides.end()[-back] : 0, k};
  }

  /// The segment's digits, and last one that numbers the groups of rows.
  [[nodiscard]] std::vector<Digit> digits_of(const Wanted& wanted) const {
    std::vector<Digit> digits = wanted.segment.digits;
    digits.push_back({Axis::Row, problem_.product.ragged == Ragged::Rows ? problem_.product.groups() : 1});
    return digits;
  }

  [[nodiscard]] Affine address_of(const std::vector<Digit>& digits, const Origin& origin) const {
    if (!origin.address) return {origin.factor->offset};
    if (!is_b_ || digits.back().size == 1 || origin.factor->strides[0] == 0) return *origin.address;
    return *origin.address + Affine::of(static_cast<int>(digits.size()) - 1, origin.factor->strides[0]);
  }

  /// A tile knows its group, which is no digit of a row or a column.
  static BoxView with_group_apart(const std::vector<Digit>& digits, BoxView view) {
    const int group = static_cast<int>(digits.size()) - 1;
    view.group_step = view.outer.step_of(group);
    std::erase_if(view.outer.terms, [&](const AffineTerm& term) { return term.variable == group; });
    return view;
  }

  /// Whether the taps are the even and the odd columns of contiguous parts of their factors. Sums are scaled tap by
  /// tap, before pairs are parted, so a scaled product has none.
  [[nodiscard]] bool come_in_pairs(const Wanted& wanted) const {
    if (problem_.product.subtotals[0].is_scaled()) return false;
    return std::ranges::all_of(wanted.by_stretch, [&](const std::vector<Origin>& taps) {
      for (std::size_t i = 0; i < taps.size(); i += 2) {
        const std::optional<Affine>& even = taps[i].address;
        if (i + 1 == taps.size() || !even || taps[i].factor != taps[i + 1].factor) return false;
        if (*even + 1 != taps[i + 1].address) return false;
        if (coalesce(wanted.segment.digits, wanted.axis, *even).stride != 2) return false;
      }
      return true;
    });
  }

  [[nodiscard]] std::optional<BoxView> in_place(const Wanted& wanted, const Origin& origin, bool is_k_major,
                                                int lanes) const {
    const Factor& factor = *origin.factor;
    const BoxDim k = k_dim(factor);
    if (factor.dtype != dtype_ || element_count(factor.shape) == 0) return std::nullopt;
    const std::vector<Digit> digits = digits_of(wanted);
    const BoxDim mn = origin.address ? with_lanes(coalesce(digits, wanted.axis, *origin.address), lanes) : BoxDim{};
    if (mn.box_divisor % (is_k_major ? kFragmentSide : kMnMajorBoxSide) != 0) return std::nullopt;
    const BoxView view =
        make_view(digits, factor.buffer, dtype_, address_of(digits, origin), is_k_major ? k : mn, is_k_major ? mn : k);
    return is_tma_addressable(problem_, view) ? std::optional(with_group_apart(digits, view)) : std::nullopt;
  }

  [[nodiscard]] std::optional<OperandPlan> all_in_place(const std::vector<Wanted>& wanted, bool is_k_major) const {
    OperandPlan plan{dtype_, is_k_major};
    for (const Wanted& one : wanted) {
      OperandSources own{{}, !is_k_major && come_in_pairs(one)};
      const int lanes = own.is_paired ? 2 : 1;
      for (const std::vector<Origin>& origins : one.by_stretch) {
        std::vector<BoxView>& sources = own.by_stretch.emplace_back();
        for (std::size_t i = 0; i < origins.size(); i += lanes) {
          const std::optional<BoxView> view = in_place(one, origins[i], is_k_major, lanes);
          if (!view) return std::nullopt;
          sources.push_back(*view);
        }
      }
      if (is_b_ && std::ssize(one.segment.taps) * tap_width_unit(one.segment, plan, own) > kWidestTile)
        return std::nullopt;
      plan.by_segment.push_back(std::move(own));
    }
    return plan;
  }

  /// Gives the copy, in a new temporary.
  BoxView repack(const Wanted& wanted, const Origin& origin, std::vector<Repack>& repacks) {
    const std::vector<Digit> digits = digits_of(wanted);
    const Factor& factor = *origin.factor;
    const Affine address = address_of(digits, origin);
    // Batches that broadcast are not copied. Digits along the tile are, even if their stride is 0.
    std::vector<int> along = is_b_ ? wanted.axis.outer : std::vector<int>{};
    along.insert(along.end(), wanted.axis.inner.begin(), wanted.axis.inner.end());
    std::vector<int> order;
    for (int digit = 0; digit < std::ssize(digits); ++digit) {
      if (address.uses(digit) && std::ranges::find(along, digit) == along.end()) order.push_back(digit);
    }
    if (origin.address) order.insert(order.end(), along.begin(), along.end());

    const BoxDim k = k_dim(factor);
    Repack copy{.source = factor.buffer,
                .source_type = factor.dtype,
                .offset = address.offset,
                .destination = {Buffer::Kind::Workspace, static_cast<int>(temporaries_.size())},
                .k = element_count(factor.shape) > 0 ? k.count : 0,
                .k_stride = k.stride,
                .pitch = repacked_pitch(k.count, dtype_)};
    Affine row;
    for (const int digit : order) {
      copy.sizes.push_back(digits[digit].size);
      copy.strides.push_back(address.step_of(digit));
      row = row * digits[digit].size + Affine::of(digit);
    }
    temporaries_.push_back({dtype_, element_count(copy.sizes) * copy.pitch});
    repacks.push_back(copy);
    const BoxDim mn = origin.address ? coalesce(digits, wanted.axis, row * copy.pitch) : BoxDim{};
    return with_group_apart(
        digits, make_view(digits, copy.destination, dtype_, row * copy.pitch, {1, multiplied_k(k.count)}, mn));
  }

  const Problem& problem_;
  bool is_b_;
  DType dtype_;
  std::vector<Temporary>& temporaries_;
};

/// What the side of a box along M or N must divide, in every source; 0 if any side will do.
std::int64_t common_box_divisor(const OperandPlan& operand, const OperandSources& own) {
  std::int64_t divisor = 0;
  for (const std::vector<BoxView>& sources : own.by_stretch) {
    for (const BoxView& source : sources) divisor = std::gcd(divisor, operand.mn_dim(source).box_divisor);
  }
  return divisor;
}

}  // namespace

std::int64_t multiplied_k(std::int64_t k) { return std::max<std::int64_t>(k, 1); }

OperandPlan plan_a(const Problem& problem, const Gemm& lowered, const AxisLayout& rows, DType dtype,
                   std::vector<Temporary>& temporaries) {
  Wanted wanted{lowered.segments[0], rows, {}};
  for (std::size_t i = 0; i < lowered.a_addresses.size(); ++i) {
    wanted.by_stretch.push_back({{&problem.product.stretches[i].a, lowered.a_addresses[i]}});
  }
  return OperandPlanner(problem, false, dtype, temporaries).plan({wanted});
}

OperandPlan plan_b(const Problem& problem, const Gemm& lowered, const std::vector<AxisLayout>& columns, DType dtype,
                   std::vector<Temporary>& temporaries) {
  const Product& product = problem.product;
  std::vector<Wanted> wanted;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const Segment& segment = lowered.segments[i];
    wanted.push_back({segment, columns[i], {}});
    for (std::size_t index = 0; index < product.stretches.size(); ++index) {
      const Stretch& stretch = product.stretches[index];
      std::vector<Origin>& origins = wanted.back().by_stretch.emplace_back();
      for (std::size_t tap = 0; tap < segment.taps.size(); ++tap) {
        const std::optional<Factor>& b = stretch.b[product.block_at(segment.taps[tap].offset)];
        origins.push_back({b ? &*b : &stretch.any_b(), segment.b_addresses[index][tap]});
      }
    }
  }
  return OperandPlanner(problem, true, dtype, temporaries).plan(wanted);
}

void drop_sweeps_into(Buffer factor, Cells& cells) {
  for (std::vector<Sweep>& kernel : cells.before) {
    std::erase_if(kernel, [&](const Sweep& sweep) { return sweep.body.stores[0].buffer == factor; });
  }
  std::erase_if(cells.before, [](const std::vector<Sweep>& kernel) { return kernel.empty(); });
  cells.temporaries[factor.index].elements = 0;
}

std::optional<OperandPlan> plan_codes(const Problem& problem, const Gemm& lowered,
                                      const std::vector<AxisLayout>& columns, const std::vector<Decoding>& decodings) {
  std::vector<Wanted> wanted;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const Segment& segment = lowered.segments[i];
    std::vector<Origin> origins;
    for (std::size_t tap = 0; tap < segment.taps.size(); ++tap) {
      const auto [block, matrix, feature] = place_of_tap(problem.product, segment, tap);
      const Factor& codes = decodings[block].stored;
      origins.push_back({&codes, matrix * codes.strides.front() + feature * codes.strides.back() + codes.offset});
    }
    wanted.push_back({segment, columns[i], {origins}});
  }
  std::vector<Temporary> none;
  std::optional<OperandPlan> plan =
      OperandPlanner(problem, true, decodings[0].stored.dtype, none).plan_in_place(wanted);
  if (plan) plan->packing = decodings[0].packing;
  return plan;
}

int tap_width_unit(const Segment& segment, const OperandPlan& b, const OperandSources& own) {
  // A lone source's last box may stick out past its columns.
  const bool is_free = b.is_k_major || (own.in_a_stretch() == 1 && common_box_divisor(b, own) == 0);
  return std::lcm(narrowest_tap(segment), is_free ? 1 : kMnMajorBoxSide / (own.is_paired ? 2 : 1));
}

BoxCut cut_boxes(const OperandPlan& operand, const OperandSources& own, int width, bool by_tma, bool is_shared) {
  const int source_mn = own.is_paired ? 2 * width : width;
  std::int64_t size = operand.is_k_major ? source_mn : round_up(source_mn, kMnMajorBoxSide);
  size = std::gcd(size, common_box_divisor(operand, own));
  if (!operand.is_k_major && by_tma) size = std::min(kMnMajorBoxSide, kSwizzleBytes / bytes_of(operand.dtype));
  // A box of metadata is one line, which has at most 256 elements of 8 bytes.
  if (operand.is_sparse && size > 256 * 8 / kPanelBytes) size /= 2;
  if (operand.is_k_major && is_shared && own.in_a_stretch() * (source_mn / size) % 2 != 0) size /= 2;
  return {static_cast<int>(size), static_cast<int>(ceil_div(source_mn, size))};
}

}  // namespace epifuse
