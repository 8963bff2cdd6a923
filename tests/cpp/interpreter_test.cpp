// What PyTorch cannot ask of the CPU back end. The acceptance cases and the random programs check the rest.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mman.h>

#include <cmath>
#include <cstdlib>
#include <stdexcept>

#include "cpu/parallel.h"
#include "cpu/views.h"
#include "host_call.h"

namespace epifuse {
namespace {

using testing::Each;
using testing::ElementsAre;

struct Interpreter : testing::Test {
  std::vector<double> run(const Program& program, const Arguments& arguments, std::size_t output = 0) {
    return values_of(program.run(arguments, memory)[output]);
  }

  HostMemory memory;
};

TEST_F(Interpreter, StridesMayBeNegativeOrZero) {
  const Tensor upside_down = view_of(memory.counting({4}), 2, {2, 2}, {-2, 1});
  const Tensor ones = view_of(memory.full({1}, 1), 0, {2, 3}, {0, 0});
  const Tensor backwards = view_of(memory.counting({3}), 2, {3}, {-1});
  const Tensor buffer = memory.full({6}, 0);
  run(returning("accum * 10 + x", "x"), {upside_down, ones, {backwards}, {view_of(buffer, 5, {2, 3}, {-3, -1})}});
  EXPECT_THAT(values_of(buffer), ElementsAre(10, 11, 12, 50, 51, 52));
}

TEST_F(Interpreter, OffsetsPassTwoToThe31) {
  constexpr std::int64_t kFar = (std::int64_t{1} << 31) + 4;
  constexpr std::size_t kBytes = (kFar + 4) * sizeof(float);
  void* const pages = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(pages, MAP_FAILED);
  const Tensor a{pages, DType::Float32, {2, 2}, {kFar, 1}};
  cpu::copy(memory.counting({2, 2}), a);
  const Tensor out = view_of(a, 2, {2, 2}, {kFar, 1});
  EXPECT_THAT(run(returning("accum + x.T", "x"), {a, a, {a}, {out}}), ElementsAre(2, 5, 7, 14));
  munmap(pages, kBytes);
}

TEST_F(Interpreter, VectorsMultiplyAsInPyTorch) {
  const Tensor vector = memory.counting({2});
  const Program program = returning("accum");
  EXPECT_EQ(program.outputs({vector, vector})[0].shape, Shape{});
  EXPECT_THAT(run(program, {vector, vector}), ElementsAre(1));
  EXPECT_THAT(run(program, {vector, memory.counting({2, 2, 2})}), ElementsAre(2, 3, 6, 7));
  EXPECT_THAT(run(program, {memory.counting({2, 2, 2}), vector}), ElementsAre(1, 3, 5, 7));
}

TEST_F(Interpreter, Int8SumsAreExactAndWrap) {
  const Tensor least = memory.tensor<std::int8_t>({1}, {-128}, DType::Int8);
  const Tensor most = memory.tensor<std::int8_t>({1}, {127}, DType::Int8);
  const auto dot = [&](const Tensor& value, std::int64_t k) {
    return run(returning("accum"), {view_of(value, 0, {1, k}, {0, 0}), view_of(value, 0, {k, 1}, {0, 0})});
  };
  EXPECT_THAT(dot(most, 100001), ElementsAre(127.0 * 127 * 100001));
  EXPECT_THAT(dot(least, (1 << 17) + 1), ElementsAre(-0x1p31 + 128 * 128));
}

TEST_F(Interpreter, SumsLoseNothingOnTheWay) {
  const Tensor x = memory.tensor({4}, {1e9F, 1, 1, -1e9F});
  EXPECT_THAT(run(returning("(accum + x).sum()", "x"), {memory.full({1, 1}, 0), memory.full({1, 4}, 0), {x}}),
              ElementsAre(2));
}

TEST_F(Interpreter, EmptyReductionsGiveTheirIdentity) {
  const Arguments arguments{memory.full({0, 3}, 1), memory.full({3, 2}, 1)};
  EXPECT_THAT(run(returning("accum.sum(0)"), arguments), ElementsAre(0, 0));
  EXPECT_THAT(run(returning("accum.logsumexp(0)"), arguments), ElementsAre(-INFINITY, -INFINITY));
}

TEST_F(Interpreter, AnInputIsReadBeforeItIsReplaced) {
  const Tensor x = memory.counting({1, 2});
  const Arguments arguments{memory.full({1, 1}, 1), memory.full({1, 2}, 5), {x}, {x, std::nullopt}};
  EXPECT_THAT(run(returning("x + accum, x * accum", "x"), arguments, 1), ElementsAre(0, 5));
  EXPECT_THAT(values_of(x), ElementsAre(5, 6));
}

TEST_F(Interpreter, BitsDoNotDependOnTheCores) {
  std::vector<float> noise(std::size_t{300} * 300);
  for (std::size_t i = 0; i < noise.size(); ++i) noise[i] = std::sin(static_cast<float>(i));
  const Tensor x = memory.tensor({300, 300}, noise);
  const Program program = returning("tanh(accum).sum(0)");
  const std::vector<double> on_all = run(program, {x, x});

  // In a child, which also shows that threads started before a fork are not missed after it.
  const auto same_on_one_core = [&] {
    if (run(program, {x, x}) != on_all) return false;
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    return sched_setaffinity(0, sizeof one, &one) == 0 && run(program, {x, x}) == on_all;
  };
  EXPECT_EXIT(std::_Exit(same_on_one_core() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST_F(Interpreter, ReshapeCopiesOnlyWhatStridesCannotExpress) {
  const cpu::Array padded{view_of(memory.counting({40}), 0, {2, 3, 4}, {18, 6, 1})};
  const cpu::Array view = cpu::reshape(padded, {3, 2, 1, 2, 2});
  EXPECT_EQ(view.data, padded.data);
  EXPECT_EQ(values_of(view), values_of(padded));
  const cpu::Array copy = cpu::reshape(padded, {2, 12});
  EXPECT_NE(copy.data, padded.data);
  EXPECT_EQ(values_of(copy), values_of(padded));
}

TEST(ParallelFor, VisitsEachItemOnce) {
  std::vector<int> visits(1000);
  cpu::parallel_for(1000, 7, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t item = begin; item < end; ++item) ++visits[item];
  });
  EXPECT_THAT(visits, Each(1));
}

TEST(ParallelFor, PassesOnAnException) {
  EXPECT_THROW(cpu::parallel_for(1000, 1, [](auto, auto) { throw std::length_error("any"); }), std::length_error);
}

}  // namespace
}  // namespace epifuse
