// `run --check` must pass what the contract allows and nothing else. A kernel that errs is stood in for by the CPU
// running a slightly different program.
#include <gmock/gmock.h>

#include "api/operands.h"
#include "cli/check.h"
#include "cli/random_data.h"
#include "cpu/interpreter.h"
#include "ir/types.h"
#include "lang/parser.h"

namespace epifuse::cli {
namespace {

using testing::HasSubstr;

cpu::Array random_matrix(std::int64_t rows, std::int64_t columns, std::uint64_t seed) {
  cpu::Array matrix = cpu::allocate(DType::BFloat16, {rows, columns});
  fill_random(matrix.data, matrix.dtype, rows * columns, seed);
  return matrix;
}

/// Checks `ran` against `meant`. Each is an expression in `accum`, or in x, which is `accum + error` for `ran`.
Verdict judge(const std::string& ran, const std::string& meant, const std::string& error = "0") {
  const cpu::Array a = random_matrix(96, 64, 1);
  const cpu::Array b = random_matrix(64, 128, 2);
  const auto problem_of = [&](const std::string& x, const std::string& result) {
    const std::string text = "def f(accum):\n  x = " + x + "\n  return " + result + "\n";
    const Function function = parse(text);
    return make_problem(function, {.out_dtype = DType::Float32}, bind(function, {a, b}));
  };
  const Problem problem = problem_of("accum + " + error, ran);
  const cpu::Array got = cpu::allocate(problem.outputs[0].dtype, problem.outputs[0].shape);
  cpu::interpret(problem.written, problem.inputs, evaluate(problem.graph.numbers, problem.inputs),
                 std::vector<Tensor>{got});
  return check(got, expected_outputs(problem_of("accum", meant), {})[0]);
}

TEST(Check, PassesTheProductsRoundingThroughAnyProgram) {
  for (const std::string program : {"x", "exp(x * 3)", "log(x)", "1 / x", "(x * 512).floor()", "x.bfloat16().square()",
                                    "(x * 512).to(int32) * 3", "where(sin(x * 64) > 0, x, -x)", "x.mean(0)",
                                    "x.logsumexp(-1)", "x[:, ::2] * silu(x[:, 1::2])", "cat([x.T, x.T * 0], -1)"}) {
    const Verdict verdict = judge(program, program, "3e-5 * sin(accum * 999)");
    EXPECT_TRUE(verdict.passed) << program << ": " << verdict.account;
  }
}

TEST(Check, FailsErrorsThatALooseToleranceWouldHide) {
  EXPECT_FALSE(judge("x", "x", "1e-3").passed);
  EXPECT_FALSE(judge("x.half().float()", "x").passed);
  EXPECT_FALSE(judge("gelu(x, approximate='tanh')", "gelu(x)").passed);
  EXPECT_FALSE(judge("x[:, 1:].sum(1)", "x.sum(1)").passed);
  EXPECT_FALSE(judge("x > 0.01", "x > 0").passed);
  EXPECT_FALSE(judge("sqrt(relu(x))", "sqrt(x)").passed);
  EXPECT_FALSE(judge("x.round().to(int32)", "x.to(int32)").passed);
}

TEST(Check, NamesTheFirstWrongElement) {
  const Verdict verdict = judge("where((arange(96)[:, None] == 95) & (arange(128) == 7), 0.0, x)", "x");
  EXPECT_THAT(verdict.account, HasSubstr("1 of 12288 elements are wrong; [95, 7] is 0"));
}

TEST(Check, CountsWhatItCannotTell) {
  const Verdict verdict = judge("1 / (x - x)", "1 / (x - x)");
  EXPECT_TRUE(verdict.passed);
  EXPECT_THAT(verdict.account, HasSubstr("12288 of 12288 elements are too sensitive"));
}

}  // namespace
}  // namespace epifuse::cli
