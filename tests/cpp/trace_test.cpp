// The graphs that programs give. tests/python/test_language.py compares their values with PyTorch's.
#include "ir/trace.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "epifuse/error.h"
#include "graph_rules.h"
#include "ir/join/join.h"
#include "ir/tracer/functions.h"
#include "ir/types.h"
#include "lang/parser.h"

namespace epifuse {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;
using Int = std::int64_t;

Tensor layout(DType dtype, const Shape& shape) { return {nullptr, dtype, shape, contiguous_strides(shape)}; }

Function function_of(const std::string& body) { return parse("def f(accum, x, bias, mask, alpha, n):\n " + body); }

std::vector<Input> inputs(Int rows = 4, double alpha = 0.5) {
  return {layout(DType::Float16, {rows, 16}),
          layout(DType::Float16, {16, 8}),
          layout(DType::BFloat16, {rows, 8}),
          layout(DType::Float32, {8}),
          layout(DType::Bool, {rows, 8}),
          Number(alpha),
          Number(Int{2})};
}

Graph graph_of(const std::string& body, Int rows = 4) {
  const Graph written = trace(function_of(body), inputs(rows), std::nullopt);
  EXPECT_EQ(broken_rule(written), "") << body;
  Graph graph = join_products(written, inputs(rows)).graph;
  EXPECT_EQ(broken_rule(graph), "") << body;
  return graph;
}

// A word for each node.
std::string outline(const Graph& graph) {
  constexpr std::array kKinds = {"accum",   "input",  "constant", "number", "arange", "",       "cast",  "reduce",
                                 "reshape", "expand", "permute",  "slice",  "cat",    "matmul", "gather"};
  std::vector<std::string_view> words;
  words.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes)
    words.push_back(node.kind == NodeKind::Pointwise ? info(node.op).name : kKinds.at(static_cast<int>(node.kind)));
  return fmt::format("{}", fmt::join(words, " "));
}

std::string repeat(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

TEST(Trace, GivesTheCheapestNodes) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"accum + bias", "accum input reshape expand add"},
      {"relu(accum)", "accum constant maximum"},
      {"accum ** 2", "accum mul"},
      {"accum ** 3", "accum mul mul"},
      {"accum ** 1", "accum"},
      {"accum ** 0.5", "accum sqrt"},
      {"accum ** -0.5", "accum rsqrt"},
      {"accum ** -1", "accum reciprocal"},
      {"2 ** accum", "accum exp2"},
      {"accum ** alpha", "accum number pow"},
      {"accum / 3", "accum constant div"},
      {"softplus(accum)", "accum softplus"},
      {"elu(accum)", "accum expm1 constant lt where"},
      {"lerp(accum, x, 0.25)", "accum input sub constant mul add"},
      {"exp(accum) + exp(accum)", "accum exp add"},
      {"accum.T.T.view(-1).view(4, 8).float().half().half()", "accum cast"},
      {"accum[:, 1:][:, ::2]", "accum slice"},
      {"x.bfloat16()", "input"},
      {"accum * exp(zeros(8) + 1).half()", "accum constant mul"},
      // None of these is an identity, for NaN or for -0.
      {"accum * 0", "accum constant mul"},
      {"accum + 0", "accum constant add"},
      {"accum - accum", "accum sub"},
      {"accum * 0.0 + accum * -0.0", "accum constant mul constant mul add"},
  };
  for (const auto& [expression, nodes] : cases)
    EXPECT_EQ(outline(graph_of("return " + expression)), nodes) << expression;
}

TEST(Trace, SizesAndArgumentsAreNeverConstants) {
  const std::string body = "return accum.mean(0) * (alpha / math.sqrt(x.shape[0] + 12))";
  // With 8 rows the two sizes are equal, which must not merge them.
  const Graph four = graph_of(body, 4);
  const Graph eight = graph_of(body, 8);
  EXPECT_EQ(outline(four), "accum reduce number div reshape number mul");
  ASSERT_EQ(outline(eight), outline(four));
  EXPECT_EQ(eight.nodes[5].index, four.nodes[5].index);
  EXPECT_TRUE(four.numbers.pinned.empty());
  EXPECT_EQ(evaluate(four.numbers, inputs(4, 3.0)).at(four.nodes[5].index), Number(0.75));
}

TEST(Trace, PinsTheArgumentsThatShapeTheGraph) {
  for (const char* expression :
       {"accum.view(-1, n * 2)", "accum[:, :n]", "accum.sum(n - 1)", "arange(n)", "accum * 2 ** n"}) {
    EXPECT_THAT(graph_of(fmt::format("return {} * alpha", expression)).numbers.pinned,
                ElementsAre(std::pair(6, Number(Int{2}))))
        << expression;
  }
  EXPECT_TRUE(graph_of("return accum * n + n // 2").numbers.pinned.empty());
}

TEST(Trace, ALaterArgumentMayBreakTheArithmetic) {
  const Graph graph = graph_of("return accum * (1 / alpha)");
  EXPECT_THAT([&] { evaluate(graph.numbers, inputs(4, 0.0)); },
              ThrowsMessage<OperandError>(HasSubstr("division by zero")));
}

TEST(Trace, OutputTypes) {
  using enum DType;
  const std::vector<std::pair<std::string, DType>> cases = {
      {"accum", Float16},
      {"x", Float16},
      {"accum.float()", Float32},
      {"accum.float() * 1", Float16},
      {"accum.bfloat16().T[1:].contiguous()", BFloat16},
      {"accum.to(x.dtype)", BFloat16},
      {"stack([accum.bfloat16(), x.bfloat16()], -1)", BFloat16},
      {"cat([accum.bfloat16(), accum.half()], -1)", Float32},
      {"cat([accum.bfloat16(), accum], -1)", Float16},
      {"accum > 0", Bool},
      {"mask.sum()", Int64},
      {"mask.sum() * 0.5", Float32},
      {"accum.sum(0) * bias", Float32},
      {"accum.sum() * bias", Float32},
      {"accum.sum(-1, True) * bias", Float32},
      {"accum.logsumexp(-1) - accum[:, 0]", Float32},
      {"accum.sum(0).half() + 1", Float32},
      {"accum * bias.sum()", Float16},
      {"accum / accum.sum(-1, keepdim=True)", Float16},
      {"accum[:, :1].softmax(-1)", Float16},
      {"accum[:, :2] * accum.amax(-1, True)", Float16},
      {"accum * (accum.amax(-1, True) * bias)", Float16},
      {"x * accum.amax(-1, True)", Float16},
      {"x.softmax(-1)", Float16},
      {"accum.softmax(-1).sum(0)", Float32},
  };
  for (const auto& [expression, dtype] : cases) {
    for (const Int rows : {1, 4}) {
      EXPECT_EQ(name_of(graph_of("return " + expression, rows).outputs.at(0).dtype), name_of(dtype)) << expression;
    }
  }
}

TEST(Trace, KeepsNamesAndMakesOutputsDistinct) {
  const Graph graph = graph_of("h = exp(accum); out1 = h * 1\n return h, h + 1, h, out1, accum.chunk(2)");
  std::vector<std::string> names;
  names.reserve(graph.outputs.size());
  for (const GraphOutput& output : graph.outputs) names.push_back(output.name);
  EXPECT_THAT(names, ElementsAre("h", "out1_", "out2", "out1", "out4", "out5"));
  EXPECT_EQ(graph.nodes[graph.outputs[0].node].name, "h");
  EXPECT_EQ(graph.nodes[graph.outputs[0].node].location.line, 2);
}

TEST(Trace, RefusesAnUpdateThatAnotherNameWouldSee) {
  for (const char* body : {
           "e = accum; accum += 1; return e",
           "e = accum.T; accum *= 2; return e + 1",
           "e = accum[:, :4]; e -= 1; return accum",
           "e = accum.float(); e += 1; return accum.sum()",
           "pair = (accum, x); accum += 1; return pair",
           "a = accum[:, :5]; b = accum[:, 4:]; a += 1; return b",
           "a = accum[:, ::2]; b = accum[:, 1::3]; a += 1; return b",
           "e = F.relu(accum, inplace=True); return e, accum",
       }) {
    EXPECT_THAT([&] { graph_of(body); }, ThrowsMessage<ProgramError>(HasSubstr("under another name"))) << body;
  }
  for (const char* body : {
           "e = accum; e += accum; e *= e; return e",
           "e = accum * 1; e += 1; return e, accum",
           "e = accum.clone(); e += 1; return e, accum",
           "e = x.float(); e += 1; return e, x",
           "e = accum; y = e + 1; accum += 1; return y, accum.view(e.size(0), -1)",
           "q, k = accum.chunk(2, -1); q *= 2; k += q; return q, k",
           "a = accum[:, ::2]; a += 1; return a * accum[:, 1::2]",
           "m = n; m += 1; return accum * m * n",
       }) {
    EXPECT_NO_THROW(graph_of(body)) << body;
  }
}

TEST(Trace, ChecksNamesAndKeywordsWithNoShapes) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"return rellu(accum)", "Did you mean 'relu'?"},
      {"return accum + bais", "Did you mean 'bias'?"},
      {"return F.gellu(accum)", "Did you mean 'gelu'?"},
      {"return accum.sigmod()", "Did you mean 'sigmoid'?"},
      {"return accum.to(torch.bfloat6)", "Did you mean 'bfloat16'?"},
      {"return np.exp(accum)", "'np' is another library"},
      {"return accum.topk(2)", "'topk' is PyTorch's, and cannot be fused"},
      {"return rotate_half(accum)", "give fuse a Python function"},
      {"return accum.add_(1)", "Nothing is changed in place"},
      {"y += 1; return accum", "'y' is not defined"},
      {"return maximum(accum)", "needs a value for 'other'"},
      {"return accum.exp(1)", "takes at most 1"},
      {"act = torch.sum; return act(accum, dims=1)", "has no parameter 'dims'"},
      {"return accum.sum(0, dim=1)", "two values for 'dim'"},
      {"return " + repeat("x, ", 17), "limit of 16"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT([&] { check(function_of(test.first)); }, ThrowsMessage<ProgramError>(HasSubstr(test.second)))
        << test.first;
    EXPECT_THROW(graph_of(test.first), ProgramError) << test.first;
  }
}

TEST(Trace, MistakesInTheTextAreProgramErrors) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"return gelu(accum, approximate='fast')", "'none' or 'tanh'"},
      {"return accum.sum(2)", "dim 2 is out of range"},
      {"return accum.max(1) + 1", ".values"},
      {"return accum.view(8 / 2, -1)", "must be an integer"},
      {"return where(accum, 1, 0)", "must be bool"},
      {"return accum & mask", "bools or integers"},
      {"return 1 - mask", "does not take bools"},
      {"return accum[mask]", "must be int64 or int32"},
      {"return accum[[0, 1]]", "cannot be indexed by a list"},
      {"return accum[::-1]", "positive step"},
      {"return accum.to(torch.float64)", "float64"},
      {"return alpha", "must be a tensor"},
      {"return ()", "no tensor"},
      {"a, b = accum.chunk(4, -1); return a", "4 values cannot be unpacked into 2"},
      {"a = [x]; b = a; a += [x]; return b", "list cannot be changed"},
      {"return accum * 10 ** 20", "64 bits"},
      {"return accum.view(1, 1, 1, 1, 1, 1, 1, 4, 8)", "limit of 8"},
      {"return accum.flatten().unbind()", "limit of 16"},
      {"return accum.view(2 ** 40, 2 ** 40)", "too many elements"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT([&] { graph_of(test.first); },
                ThrowsMessage<ProgramError>(AllOf(HasSubstr("line 2"), HasSubstr(test.second))))
        << test.first;
  }
}

TEST(Trace, AMismatchNamesTheOperandsBehindIt) {
  EXPECT_THAT([] { graph_of("y = exp(bias)\n return x + accum, accum.T * y"); },
              ThrowsMessage<OperandError>(AllOf(HasSubstr("line 3"), HasSubstr("[8, 4] and [8]"),
                                                HasSubstr("bias is float32[8]"), HasSubstr("accum is float32[4, 8]"),
                                                Not(HasSubstr("x is")))));
  for (const char* expression :
       {"accum.view(5, -1)", "accum.split([4, 5], 1)", "cat([accum, x.T])", "accum[4]", "accum[:0].amax()"}) {
    EXPECT_THROW(graph_of(std::string("return ") + expression), OperandError) << expression;
  }
}

TEST(Trace, AShortTextCannotMakeEndlessWork) {
  for (const std::string& body : {
           "t = (x, x); " + repeat("t = (t, t); ", 100) + "return t",
           "t = (x, x); " + repeat("t = t + t; ", 100) + "return t",
           "t = (); " + repeat("t = (t,); ", 20000) + "return t",
           std::string("return () * 2 ** 62"),
           std::string("return arange(2 ** 40).unbind()"),
           std::string("return accum[:0].chunk(2 ** 62)"),
           "t = (x,) * 4000; " + repeat("y = cat(t); ", 4000) + "return y",
       }) {
    EXPECT_THAT([&] { graph_of(body); }, ThrowsMessage<ProgramError>(HasSubstr("limit of 4096"))) << body.substr(0, 40);
  }
}

TEST(Trace, TheLongestProgramsFit) {
  EXPECT_EQ(graph_of("return accum" + repeat(" + x", 4096)).nodes.size(), 4098U);
  EXPECT_EQ(outline(graph_of("return accum" + repeat(".T", 20000))), "accum");
  EXPECT_NO_THROW(graph_of(repeat("x = layer_norm(x, [8], bias, bias); ", 4096) + "return x"));
}

// With EPIFUSE_UPDATE_DOCS set, this rewrites the table instead.
TEST(Manual, ListsEveryFunction) {
  const std::string path = EPIFUSE_SOURCE_DIR "/docs/language.md";
  const std::string marker = "<!-- The rest is generated: EPIFUSE_UPDATE_DOCS=1 build/trace_test -->\n";
  std::ostringstream page;
  page << std::ifstream(path).rdbuf();
  const std::string text = page.str();
  ASSERT_THAT(text, HasSubstr(marker));
  const std::size_t start = text.find(marker) + marker.size();
  if (std::getenv("EPIFUSE_UPDATE_DOCS") != nullptr) {
    std::ofstream(path) << text.substr(0, start) << tracer::function_table();
    GTEST_SKIP() << "rewrote " << path;
  }
  EXPECT_EQ(text.substr(start), tracer::function_table());
}

}  // namespace
}  // namespace epifuse
