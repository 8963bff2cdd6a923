// The host's meaning of ops and casts, at the values where implementations differ.
#include "ir/ops.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "ir/convert.h"

namespace epifuse {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr std::int64_t kLeast = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();

double real(Op op, double a, double b = 0) { return info(op).on_floats(std::array{a, b}.data()); }

std::int64_t whole(Op op, std::int64_t a, std::int64_t b = 0) { return info(op).on_integers(std::array{a, b}.data()); }

TEST(Ops, EachRowHasTheMeaningsThatItsRuleNeeds) {
  for (const OpInfo& row : all_ops()) {
    EXPECT_EQ(row.on_floats != nullptr, row.rule != TypeRule::Bitwise) << row.name;
    EXPECT_EQ(row.on_integers != nullptr, row.rule != TypeRule::Floating && row.rule != TypeRule::Order) << row.name;
  }
}

TEST(Ops, IntegerDivisionRoundsDownAndNeverTraps) {
  EXPECT_EQ(whole(Op::FloorDivide, -7, 2), -4);
  EXPECT_EQ(whole(Op::TruncDivide, -7, 2), -3);
  EXPECT_EQ(whole(Op::Remainder, -7, 2), 1);
  EXPECT_EQ(whole(Op::Remainder, 7, -2), -1);
  for (const Op op : {Op::FloorDivide, Op::TruncDivide, Op::Remainder}) EXPECT_EQ(whole(op, -7, 0), 0);
  EXPECT_EQ(whole(Op::FloorDivide, kLeast, -1), kLeast);
  EXPECT_EQ(whole(Op::Remainder, kLeast, -1), 0);
}

TEST(Ops, IntegersWrap) {
  EXPECT_EQ(whole(Op::Add, kMost, 1), kLeast);
  EXPECT_EQ(whole(Op::Abs, kLeast), kLeast);
  EXPECT_EQ(whole(Op::Pow, 2, 64), 0);
  EXPECT_EQ(whole(Op::Pow, -3, 3), -27);
  EXPECT_EQ(whole(Op::Pow, -1, -3), -1);
  EXPECT_EQ(whole(Op::Pow, 2, -1), 0);
}

TEST(Ops, NotOfTrueIsFalse) {
  const std::int64_t one = 1;
  EXPECT_EQ(on_integers(Op::Not, DType::Bool)(&one), 0);
  EXPECT_EQ(on_integers(Op::Not, DType::Int8)(&one), -2);
}

TEST(Ops, ExtremaKeepNaN) {
  for (const Op op : {Op::Maximum, Op::Minimum}) {
    EXPECT_TRUE(std::isnan(real(op, kNaN, 1)));
    EXPECT_TRUE(std::isnan(real(op, 1, kNaN)));
  }
}

TEST(Ops, SlopesAreDerivatives) {
  for (const auto& [op, slope] :
       {std::pair{Op::Silu, Op::SiluSlope}, {Op::Gelu, Op::GeluSlope}, {Op::GeluTanh, Op::GeluTanhSlope}}) {
    for (int quarters = -32; quarters <= 32; ++quarters) {
      const double x = quarters / 4.0;
      EXPECT_NEAR(real(slope, x), (real(op, x + 1e-5) - real(op, x - 1e-5)) / 2e-5, 1e-8) << info(op).name << x;
    }
  }
}

TEST(Casts, FromFloatSaturate) {
  EXPECT_EQ(cast(kInfinity, DType::Float8E4M3), Number{448.0});
  EXPECT_EQ(cast(-1e9, DType::Float8E5M2), Number{-57344.0});
  EXPECT_EQ(cast(1e9, DType::Float16), Number{kInfinity});
  EXPECT_EQ(cast(-1.0, DType::UInt8), Number{std::int64_t{0}});
  EXPECT_EQ(cast(0x1p63, DType::Int64), Number{kMost});
  EXPECT_EQ(cast(kNaN, DType::Int64), Number{std::int64_t{0}});
  EXPECT_EQ(cast(kNaN, DType::Bool), Number{true});
}

TEST(Casts, BetweenIntegersWrap) {
  EXPECT_EQ(cast(std::int64_t{200}, DType::Int8), Number{std::int64_t{-56}});
  EXPECT_EQ(cast(std::int64_t{-1}, DType::UInt8), Number{std::int64_t{255}});
  EXPECT_EQ(cast(std::int64_t{256}, DType::Bool), Number{true});
}

}  // namespace
}  // namespace epifuse
