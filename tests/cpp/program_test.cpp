#include "epifuse/program.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include "api/call_table.h"
#include "api/operands.h"
#include "host_call.h"
#include "lang/parser.h"

namespace epifuse {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr Device kGpu{Device::Kind::Cuda, 0};

Tensor layout(const Shape& shape, DType dtype = DType::Float32, Device device = {}) {
  return {nullptr, dtype, shape, contiguous_strides(shape), device};
}

struct Calls : testing::Test {
  std::string refusal(const Program& program, const Arguments& arguments) {
    try {
      program.run(arguments, memory);
    } catch (const OperandError& error) {
      return error.what();
    }
    return "accepted";
  }

  std::vector<double> run(const Program& program, std::vector<Input> inputs) {
    return values_of(program.run({a, b, std::move(inputs)}, memory)[0]);
  }

  HostMemory memory;
  // Their product is 3 everywhere.
  Tensor a = memory.full({2, 3}, 1);
  Tensor b = memory.full({3, 2}, 1);
  Program residual = returning("accum + x", "x");
};

TEST_F(Calls, DefaultsFillWhatIsLeftOut) {
  const Program program = returning("accum * gain + shift", "gain=2, shift=0.5");
  EXPECT_THAT(program.parameters(), ElementsAre("gain", "shift"));
  EXPECT_THAT(run(program, {}), Each(6.5));
  EXPECT_THAT(run(program, {std::monostate{}, Number{1.0}}), Each(7));
  EXPECT_THAT(refusal(residual, {a, b}), HasSubstr("input 'x' of f is missing"));
  EXPECT_THAT(refusal(residual, {a, b, {a, a}}), HasSubstr("takes 1 inputs"));
}

TEST_F(Calls, EachCallSeesItsOwnNumbers) {
  EXPECT_THAT(run(residual, {Number{1.0}}), Each(4));
  EXPECT_THAT(run(residual, {Number{2.0}}), Each(5));
  const Program sum = returning("(accum + x).sum(dim)", "x, dim");
  const Tensor x = memory.counting({2, 2});
  for (int round = 0; round < 2; ++round) {
    EXPECT_THAT(run(sum, {x, Number{std::int64_t{0}}}), ElementsAre(8, 10));
    EXPECT_THAT(run(sum, {x, Number{std::int64_t{1}}}), ElementsAre(7, 11));
  }
}

TEST_F(Calls, TheKindOfANumberDecidesTheType) {
  const Tensor bytes = layout({2, 2}, DType::Int8);
  EXPECT_EQ(residual.outputs({bytes, bytes, {Number{std::int64_t{1}}}})[0].dtype, DType::Int32);
  EXPECT_EQ(residual.outputs({bytes, bytes, {Number{1.0}}})[0].dtype, DType::BFloat16);
}

TEST_F(Calls, ProductsThatCannotBeFormedAreNamed) {
  const auto why = [&](const Tensor& left, const Tensor& right) { return refusal(returning("accum"), {left, right}); };
  EXPECT_THAT(why(a, a), AllOf(HasSubstr("float32[2, 3]"), HasSubstr("3 and 2")));
  EXPECT_THAT(why(a, layout({3, 2}, DType::Float16)), HasSubstr("float16[3, 2]"));
  EXPECT_THAT(why(layout({}), b), HasSubstr("at least one dim"));
  EXPECT_THAT(why(layout({4, 2, 3}), layout({5, 3, 2})), HasSubstr("4 and 5 do not broadcast"));
  EXPECT_THAT(why(layout({std::int64_t{1} << 31, 3}), b), HasSubstr("2^31"));
}

TEST_F(Calls, MalformedTensorsAreNamed) {
  const auto why = [&](const Tensor& x) { return refusal(residual, {a, b, {x}}); };
  EXPECT_THAT(why(layout({2})), AllOf(HasSubstr("input 'x'"), HasSubstr("has no data")));
  EXPECT_THAT(why(layout(Shape(9, 1))), HasSubstr("limit is 8"));
  EXPECT_THAT(why(view_of(a, 0, {2, 2}, {1})), HasSubstr("one stride for each dim"));
  EXPECT_THAT(why(view_of(a, 0, {-2}, {1})), HasSubstr("negative size"));
  EXPECT_THAT(why(view_of(a, 0, {2}, {std::int64_t{1} << 62})), HasSubstr("too large"));
  EXPECT_THAT(why({static_cast<char*>(a.data) + 2, DType::Float32, {2}, {1}}), HasSubstr("4-byte"));
  EXPECT_THAT(why(layout({2}, DType::Float32, kGpu)), HasSubstr("is on cuda:0, but a is on cpu"));
}

TEST_F(Calls, OperandsOnTwoGpusAreRefused) {
  Tensor far = memory.full({2, 2}, 1);
  far.device = {Device::Kind::Cuda, 1};
  a.device = b.device = kGpu;
  const auto names_both = HasSubstr("is on cuda:1, but a is on cuda:0");
  EXPECT_THAT(refusal(residual, {a, b, {far}}), names_both);
  EXPECT_THAT(refusal(residual, {a, b, {Number{1.0}}, {far}}), names_both);
  b.device = far.device;
  EXPECT_THAT(refusal(residual, {a, b, {Number{1.0}}}), names_both);
}

TEST_F(Calls, ABackEndNeedsItsOwnDevice) {
  EXPECT_THAT(refusal(returning("accum", "", {.backend = Backend::Hopper}), {a, b}), HasSubstr("runs on a GPU"));
  a.device = b.device = kGpu;
  EXPECT_THAT(refusal(returning("accum", "", {.backend = Backend::Cpu}), {a, b}), HasSubstr("runs on the host"));
}

TEST_F(Calls, BadOptionsAreRefused) { EXPECT_THROW(returning("accum", "", {.max_sms = -1}), Error); }

TEST_F(Calls, AHostScalarBesideGpuOperandsIsANumber) {
  a.device = b.device = kGpu;
  const Operands operands = bind(parse("def f(accum, s): return accum * s"), {a, b, {memory.full({}, 2.5)}});
  EXPECT_EQ(std::get<Number>(operands.inputs[2]), Number{2.5});
}

TEST_F(Calls, OutKeepsItsTypeAndMustFit) {
  const Tensor bytes = memory.tensor<std::uint8_t>({2, 2}, {9, 9, 9, 9}, DType::UInt8);
  residual.run({a, b, {Number{500.0}}, {bytes}}, memory);
  EXPECT_THAT(values_of(bytes), Each(255));
  EXPECT_THAT(refusal(residual, {a, b, {Number{1.0}}, {bytes, bytes}}), HasSubstr("2 entries, but f returns 1"));
  EXPECT_THAT(refusal(residual, {a, b, {Number{1.0}}, {memory.full({4}, 0)}}), HasSubstr("[2, 2]"));
}

TEST_F(Calls, OverlapIsCheckedOnEveryCall) {
  const Tensor buffer = memory.full({32}, 1);
  const auto with_out_at = [&](std::int64_t offset) {
    return refusal(residual, {a, b, {view_of(buffer, 0, {2, 2}, {8, 1})}, {view_of(buffer, offset, {2, 2}, {8, 1})}});
  };
  EXPECT_EQ(with_out_at(4), "accepted");
  EXPECT_EQ(with_out_at(0), "accepted");
  const std::vector<double> before = values_of(buffer);
  EXPECT_THAT(with_out_at(8), AllOf(HasSubstr("out[0]"), HasSubstr("overlaps input 'x'")));
  EXPECT_EQ(values_of(buffer), before);
}

TEST_F(Calls, InPlaceNeedsEachElementReadWhereItIsWritten) {
  const Tensor x = memory.counting({2, 2});
  const Tensor turned = view_of(x, 0, {2, 2}, {1, 2});
  const Program reads_turned = returning("accum + x.T", "x");
  EXPECT_THAT(refusal(reads_turned, {a, b, {x}, {x}}), HasSubstr("read at other positions"));
  EXPECT_THAT(refusal(residual, {a, b, {turned}, {x}}), HasSubstr("read at other positions"));
  EXPECT_THAT(refusal(returning("accum + x[0]", "x"), {a, b, {x}, {x}}), HasSubstr("read at other positions"));
  EXPECT_EQ(refusal(reads_turned, {a, b, {x}, {turned}}), "accepted");
  EXPECT_EQ(refusal(returning("accum + x.view(2, 2)", "x"), {a, b, {view_of(x, 0, {4}, {1})}, {x}}), "accepted");
  EXPECT_THAT(values_of(x), ElementsAre(6, 7, 8, 9));
}

TEST_F(Calls, TheHostRefusesWhatAGpuWould) {
  const Program softmax = returning("accum / accum.sum(-1, keepdim=True)");
  EXPECT_THROW(softmax.run({a, memory.full({3, 300}, 1)}, memory), ProgramError);
}

TEST_F(Calls, AFactorIsNeverReplaced) {
  const Tensor square = memory.full({2, 2}, 1);
  EXPECT_THAT(refusal(residual, {square, memory.full({2, 2}, 1), {square}, {square}}), HasSubstr("overlaps a "));
}

TEST_F(Calls, AProgramThatWritesItsProductsTakesOnlyInputs) {
  const Program twice("def twice(x, w): return x @ w + (2 * x) @ w");
  EXPECT_FALSE(twice.takes_accum());
  EXPECT_THAT(values_of(twice.run({.inputs = {a, b}}, memory)[0]), Each(9));
  EXPECT_THAT(refusal(twice, {a, b}), HasSubstr("takes no a and b"));
}

TEST_F(Calls, ThreadsShareAProgram) {
  const Program total = returning("accum.sum()");
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      HostMemory own;
      for (int rows = 1; rows <= 50; ++rows) {
        EXPECT_THAT(values_of(total.run({own.full({rows, 3}, 1), b}, own)[0]), ElementsAre(6 * rows));
      }
    });
  }
}

TEST(CallTable, DropsTheCallUnusedTheLongest) {
  const Function function = parse("def f(accum): return accum");
  const auto with_rows = [](std::int64_t rows) { return Operands{{layout({rows, 8}), layout({8, 8})}}; };
  CallTable table(2);
  const auto insert = [&](std::int64_t rows) {
    return table.insert(with_rows(rows), std::make_shared<const PreparedCall>(function, Options{}, with_rows(rows)));
  };
  const CallTable::Call first = insert(1);
  insert(2);
  EXPECT_EQ(insert(1), first);
  insert(3);
  EXPECT_EQ(table.find(with_rows(1)), first);
  EXPECT_EQ(table.find(with_rows(2)), nullptr);
  EXPECT_NE(table.find(with_rows(3)), nullptr);
}

}  // namespace
}  // namespace epifuse
