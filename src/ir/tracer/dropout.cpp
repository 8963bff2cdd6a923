// Dropout. Its mask is a hash of a seed and of each element's place, so whatever computes it gets the same one.
// python/epifuse/_pytorch/dropout.py has the same hash in PyTorch.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ir/tracer/functions.h"
#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse::tracer {
namespace {

// Words have 32 bits and multipliers 31, so no int64 overflows where PyTorch computes the hash.
constexpr std::int64_t kWord = 0xFFFFFFFF;
constexpr auto kMultipliers = std::to_array<std::int64_t>({0x7FEB352D, 0x5BD1E995, 0x2C1B3C6D, 0x6C8E9CF5, 0x297A2D39});

class Hash {
 public:
  explicit Hash(Builder& builder) : b_(builder) {}

  /// A uniform int32 for each element.
  [[nodiscard]] Traced words(const Traced& seed, const Shape& shape) const {
    Shape rows = shape;
    const std::int64_t width = rows.empty() ? 1 : std::exchange(rows.back(), 1);
    const auto [first, second] = keys(seed, b_.reshape(b_.arange(element_count(rows)), rows));
    const auto narrow = [&](const Traced& x) { return b_.convert(x, DType::Int32); };
    const Traced spread = times(exclusive_or(narrow(b_.arange(width)), narrow(first)), 0);
    const Traced top = b_.apply(Op::And, {b_.apply(Op::ShiftRight, {spread, 16}), 0xFFFF});
    return b_.reshape(times(exclusive_or(exclusive_or(spread, top), narrow(second)), 1), shape);
  }

 private:
  /// Two words for each row, by Philox's rounds. A row shares their cost, so its elements need just two products each.
  [[nodiscard]] std::pair<Traced, Traced> keys(const Traced& seed, const Traced& row) const {
    const std::array halves = {low(seed), low(high(seed))};
    const Traced start = exclusive_or(row, seed);
    std::pair<Traced, Traced> state = {low(start), low(high(start))};
    for (std::size_t round = 0; round < kMultipliers.size(); ++round) {
      const Traced salted = exclusive_or(state.first, Scalar{kMultipliers.at(kMultipliers.size() - 1 - round)});
      const Traced product = times(salted, round);
      state = {exclusive_or(exclusive_or(high(product), state.second), halves.at(round % 2)), low(product)};
    }
    return state;
  }

  [[nodiscard]] Traced times(const Traced& word, std::size_t round) const {
    return b_.apply(Op::Mul, {word, Scalar{kMultipliers.at(round)}});
  }
  [[nodiscard]] Traced exclusive_or(const Traced& x, const Term& y) const { return b_.apply(Op::Xor, {x, y}); }
  [[nodiscard]] Traced low(const Traced& x) const { return b_.apply(Op::And, {x, Scalar{kWord}}); }
  [[nodiscard]] Traced high(const Traced& x) const { return b_.apply(Op::ShiftRight, {x, 32}); }

  Builder& b_;
};

double probability(const Call& call) {
  const double p = as_double(call.builder().scalars().pin(call.scalar(1)));
  if (std::isnan(p) || p < 0 || p > 1) call.refuse(1, "between 0 and 1");
  return p;
}

// True where an element is kept. Argument 1 is the probability that it is not.
Traced mask(const Call& call, const Shape& shape, std::size_t seed_slot) {
  Builder& b = call.builder();
  const Traced seed = call.tensor(seed_slot);
  if (is_floating(seed.dtype) || element_count(seed.shape) != 1)
    call.refuse(seed_slot, "an integer, or an integer tensor of one element");
  const Traced words = Hash(b).words(b.reshape(b.convert(seed, DType::Int64), {}), shape);
  Scalars& scalars = b.scalars();
  const Scalar dropped = scalars.apply(Op::Trunc, {scalars.apply(Op::Mul, {call.scalar(1), {0x1p32}})});
  const Scalar least = scalars.apply(Op::Sub, {scalars.apply(Op::Minimum, {dropped, {kWord}}), {kWord / 2 + 1}});
  return b.apply(Op::LessEqual, {least, words});
}

Value dropout_mask(const Call& call) {
  const Shape shape = call.integers(0);
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) call.refuse(0, "sizes of at least 0");
  call.builder().check(shape);
  static_cast<void>(probability(call));
  return mask(call, shape, 2);
}

Value dropout(const Call& call) {
  Builder& b = call.builder();
  Traced x = call.tensor(0);
  const double p = probability(call);
  if (!call.flag(2) || p == 0) return x;
  if (!is_floating(x.dtype)) call.refuse(0, "a floating tensor");
  if (!call.has(4)) {
    b.fail("dropout() needs a seed, which only a call from Python draws by itself",
           "Add an integer parameter, and write dropout(x, p, seed=that).");
  }
  const Term scale =
      p == 1 ? Term(0.0) : b.operate(Operator::Divide, {1, b.operate(Operator::Subtract, {1, call.scalar(1)})});
  // A product, so that a NaN that is dropped stays one, as in PyTorch.
  Traced result = b.apply(Op::Mul, {x, b.apply(Op::Where, {mask(call, x.shape, 4), scale, 0.0})});
  result.eager = x.eager;
  result.origin = x.origin;
  if (call.flag(3)) b.overwrite(x);
  return result;
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"dropout", "input, p=0.5, training|train=True, inplace=False, *, seed=None", dropout},
    {"dropout_mask", "size, p, seed", dropout_mask},
});

}  // namespace

std::span<const FunctionRow> dropout_functions() { return kRows; }

}  // namespace epifuse::tracer
