// The device's functions and casts, on the twin of their PTX, against the op table and the host's casts.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iomanip>
#include <limits>
#include <map>
#include <random>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ir/convert.h"
#include "ir/ops.h"
#include "ir/types.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __device__
#define __forceinline__ inline
// NOLINTEND(bugprone-reserved-identifier)

#include "../twin/ptx_math.h"
// The twin comes first, to take the place of ptx_math.cuh.
#include "kernels/math.cuh"

namespace epifuse::device {
namespace {

template <class T>
using Function = T (*)(T, T);

// By the text that the op table prints, so that a row which names the wrong function fails.
#define UNARY(name) {#name "({0})", [](T a, T) { return static_cast<T>(name(a)); }}
#define BINARY(name) {#name "({0}, {1})", [](T a, T b) { return static_cast<T>(name(a, b)); }}

template <class T>
std::map<std::string_view, Function<T>> functions() {
  std::map<std::string_view, Function<T>> all = {
      BINARY(add),  BINARY(sub),   BINARY(mul),        BINARY(floor_divide), BINARY(trunc_divide),
      BINARY(pow),  UNARY(neg),    BINARY(remainder),  BINARY(maximum),      BINARY(minimum),
      UNARY(abs),   UNARY(sign),   UNARY(floor),       UNARY(ceil),          UNARY(round),
      UNARY(trunc), UNARY(is_nan), UNARY(is_infinite), UNARY(is_finite)};
  if constexpr (kSame<T, float>) {
    all.insert({BINARY(divide),   UNARY(sqrt),     UNARY(rsqrt),   UNARY(reciprocal),     UNARY(exp),
                UNARY(exp2),      UNARY(expm1),    UNARY(log),     UNARY(log2),           UNARY(log1p),
                UNARY(sin),       UNARY(cos),      UNARY(erf),     UNARY(tanh),           UNARY(sigmoid),
                UNARY(silu),      UNARY(gelu),     UNARY(mish),    UNARY(silu_slope),     UNARY(gelu_slope),
                UNARY(gelu_tanh), UNARY(softplus), UNARY(ordinal), UNARY(gelu_tanh_slope)});
  } else {
    all.insert({UNARY(invert), BINARY(left_shift), BINARY(right_shift)});
  }
  return all;
}

bool is_call(const OpInfo& row) { return row.cuda.ends_with(')'); }

std::vector<float> special_floats() {
  std::vector<float> values;
  for (const float size :
       {0.0F, 0x1p-149F, 0x1.8p-140F, 0x1p-126F, 1e-30F, 0.1F,        0.5F,  0.99999994F,   1.0F,      1.0000001F, 1.5F,
        2.0F, 3.0F,      7.0F,        20.0F,     448.0F, 16777215.0F, 1e30F, 3.4028235e38F, kInfinity, kNaN}) {
    values.insert(values.end(), {size, -size});
  }
  return values;
}

/// Every binade, and more closely the range in which activations bend.
std::vector<float> swept_floats() {
  std::vector<float> values = special_floats();
  for (u64 bits = 0; bits < u64{1} << 32; bits += 40009) values.push_back(bit_cast<float>(static_cast<u32>(bits)));
  for (int step = -100000; step <= 100000; ++step) values.push_back(static_cast<float>(step) * 1.7e-4F);
  return values;
}

/// The error as a share of what is allowed. Near the largest float32, infinity stands for what lies beyond.
double share_of_bound(float got, double want, double relative, double absolute) {
  if (std::isnan(want) || std::isnan(got)) return std::isnan(want) && std::isnan(got) ? 0 : kInfinity;
  if (got == static_cast<float>(want)) return 0;
  if (std::isinf(want)) return kInfinity;
  const double value = std::isinf(got) ? std::copysign(0x1p128, got) : got;
  return std::abs(value - want) / std::max(std::abs(want) * relative, absolute);
}

void expect_within(Op op, const std::vector<std::array<float, 2>>& arguments, double relative, double absolute) {
  const OpInfo& row = info(op);
  const Function<float> function = functions<float>().at(row.cuda);
  for (const auto& [a, b] : arguments) {
    const double want = row.on_floats(std::array<double, 2>{a, b}.data());
    const float got = function(a, b);
    if (share_of_bound(got, want, relative, absolute) <= 1) continue;
    FAIL() << row.name << "(" << a << ", " << b << ") gives " << std::setprecision(9) << got << ", not " << want;
  }
}

/// Every pair of special values, and then random pairs of two kinds: any bits, and everyday sizes.
std::vector<std::array<float, 2>> float_pairs() {
  std::vector<std::array<float, 2>> pairs;
  for (const float a : special_floats()) {
    for (const float b : special_floats()) pairs.push_back({a, b});
  }
  std::mt19937 random(1);
  std::uniform_int_distribution<int> tenths(-999, 999);
  const auto any = [&] { return bit_cast<float>(static_cast<u32>(random())); };
  const auto everyday = [&] { return static_cast<float>(tenths(random)) / 10; };
  for (int i = 0; i < 100000; ++i) pairs.insert(pairs.end(), {{any(), any()}, {everyday(), everyday()}});
  return pairs;
}

TEST(DeviceMath, UnaryFunctionsMeetTheBound) {
  for (const OpInfo& row : all_ops()) {
    if (row.arity != 1 || row.on_floats == nullptr) continue;
    const bool is_periodic = row.op == Op::Sin || row.op == Op::Cos;
    std::vector<std::array<float, 2>> arguments;
    for (const float x : swept_floats()) {
      if (!is_periodic || !std::isfinite(x) || std::abs(x) <= 1e7) arguments.push_back({x, 0});
    }
    const bool is_exact = row.rule != TypeRule::Floating;
    expect_within(row.op, arguments, is_exact ? 0 : 1e-5, is_exact ? 0 : 1e-6);
  }
}

TEST(DeviceMath, SmallResultsKeepTheirDigits) {
  std::vector<std::array<float, 2>> arguments;
  for (int step = 0; step < 20000; ++step) {
    const float x = std::exp2(static_cast<float>(step) / -500);
    arguments.insert(arguments.end(), {{x, 0}, {-x, 0}, {-80 * x, 0}});
  }
  for (const Op op : {Op::Expm1, Op::Log1p, Op::Tanh, Op::Softplus}) expect_within(op, arguments, 5e-5, 0);
}

TEST(DeviceMath, ArithmeticIsExact) {
  const auto pairs = float_pairs();
  for (const Op op : {Op::Add, Op::Sub, Op::Mul, Op::Maximum, Op::Minimum, Op::Remainder}) {
    expect_within(op, pairs, 0, 0);
  }
}

TEST(DeviceMath, QuotientsAreWithinARounding) {
  const auto pairs = float_pairs();
  for (const Op op : {Op::Div, Op::FloorDivide, Op::TruncDivide}) expect_within(op, pairs, 0x1p-22, 0x1p-148);
}

TEST(DeviceMath, RepresentableQuotientsAreExact) {
  std::mt19937 random(2);
  const auto twelve_bits = [&] {
    return std::ldexp(static_cast<float>(random() % 4096 + 1), static_cast<int>(random() % 100) - 50);
  };
  for (int i = 0; i < 200000; ++i) {
    const float quotient = twelve_bits();
    const float divisor = -twelve_bits();
    ASSERT_EQ(divide(quotient * divisor, divisor), quotient) << divisor;
  }
  EXPECT_TRUE(std::signbit(divide(0.0F, -3.0F)));
  EXPECT_TRUE(std::signbit(divide(-0.0F, 3.0F)));
}

TEST(DeviceMath, PowersMeetTheBound) {
  auto pairs = float_pairs();
  // Bases near 1 and far from it, with exponents that take the result anywhere up to overflow.
  std::mt19937 random(3);
  std::uniform_real_distribution<float> unit(-1, 1);
  for (int i = 0; i < 300000; ++i) {
    const float base = std::exp2(unit(random) * std::exp2(static_cast<float>(i % 24) - 16));
    pairs.push_back({base, (54 + 75 * unit(random)) / std::log2(base)});
  }
  expect_within(Op::Pow, pairs, 1e-5, 1e-6);
}

template <class T>
constexpr DType kDType = kSame<T, bool>    ? DType::Bool
                         : kSame<T, u8>    ? DType::UInt8
                         : kSame<T, i8>    ? DType::Int8
                         : kSame<T, i16>   ? DType::Int16
                         : kSame<T, i32>   ? DType::Int32
                         : kSame<T, i64>   ? DType::Int64
                         : kSame<T, e4m3>  ? DType::Float8E4M3
                         : kSame<T, e5m2>  ? DType::Float8E5M2
                         : kSame<T, f16>   ? DType::Float16
                         : kSame<T, bf16>  ? DType::BFloat16
                         : kSame<T, float> ? DType::Float32
                                           : DType::Float64;

template <class T>
T host_cast(const Number& value) {
  T result{};
  store_number(&result, kDType<T>, value);
  return result;
}

template <class T>
std::vector<T> special_integers() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values = {Limits::min(), static_cast<T>(Limits::min() + 1), Limits::max()};
  for (std::int64_t x = -130; x <= 130; ++x)
    values.push_back(host_cast<T>(x % 4 == 0 ? x * x * x * x * x * 251 : x / 2));
  return values;
}

template <class T>
void check_integer_ops() {
  const auto all = functions<T>();
  const std::vector<T> values = special_integers<T>();
  for (const OpInfo& row : all_ops()) {
    if (row.on_integers == nullptr || !is_call(row)) continue;
    const Function<T> function = all.at(row.cuda);
    for (const T a : values) {
      for (const T b : values) {
        const std::int64_t want = on_integers(row.op, kDType<T>)(std::array<std::int64_t, 2>{a, b}.data());
        if (function(a, b) == static_cast<T>(want)) continue;
        FAIL() << row.name << "(" << +a << ", " << +b << ") on " << name_of(kDType<T>) << " gives " << +function(a, b);
      }
    }
  }
}

TEST(DeviceMath, IntegersWrapAsOnTheHost) {
  check_integer_ops<bool>();
  check_integer_ops<u8>();
  check_integer_ops<i8>();
  check_integer_ops<i16>();
  check_integer_ops<i32>();
  check_integer_ops<i64>();
}

/// Every value of a narrow float. For the wide ones, each such value, its ties with the next, and their neighbours.
template <class T>
std::vector<T> cast_sources() {
  std::vector<T> values;
  if constexpr (kIsNarrowFloat<T>) {
    for (int bits = 0; bits < 1 << 8 * sizeof(T); ++bits) values.push_back({static_cast<decltype(T::bits)>(bits)});
  } else if constexpr (std::is_floating_point_v<T>) {
    for (const float x : special_floats()) values.push_back(x);
    for (u64 bits = 0; bits < u64{1} << 32; bits += (bits >> 23 & 0xFF) - 100 < 60 ? 0x7000 : 0x38000) {
      for (const int nudge : {-1, 0, 1}) values.push_back(bit_cast<float>(static_cast<u32>(bits + nudge)));
    }
  } else {
    values = special_integers<T>();
  }
  return values;
}

template <class T>
bool same_value(T got, const Number& want) {
  const Number value = load_number(&got, kDType<T>);
  const auto* const real = std::get_if<double>(&value);
  if (real == nullptr) return value == want;
  const double wanted = std::get<double>(want);
  return std::isnan(wanted) ? std::isnan(*real) : bit_cast<u64>(*real) == bit_cast<u64>(wanted);
}

template <class To, class From>
void check_cast(const std::vector<From>& sources) {
  for (const From from : sources) {
    const Number value = load_number(&from, kDType<From>);
    const Number want = cast(value, kDType<To>);
    const auto wide = widen_pair(Packed<From, 2>{{{}, from}}).at[1];
    if (same_value(convert<To>(from), want) && same_value(convert_pair<To>(decltype(wide){}, wide).at[1], want))
      continue;
    FAIL() << name_of(kDType<From>) << " to " << name_of(kDType<To>) << " of " << testing::PrintToString(value);
  }
}

template <class... Types>
void check_casts_between() {
  const auto from = []<class From>(From) {
    const std::vector<From> sources = cast_sources<From>();
    (check_cast<Types, From>(sources), ...);
  };
  (from(Types{}), ...);
}

TEST(DeviceCasts, AgreeWithTheHost) {
  check_casts_between<bool, u8, i8, i16, i32, i64, e4m3, e5m2, f16, bf16, float, double>();
}

}  // namespace
}  // namespace epifuse::device
