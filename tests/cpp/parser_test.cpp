#include "lang/parser.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include "epifuse/error.h"

namespace epifuse {
namespace {

using testing::HasSubstr;

std::string repeat(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

// The body without its layout.
std::string outline(const std::string& text) {
  const Function function = parse(text);
  std::string result;
  for (const Statement& statement : function.body) {
    for (const ExprId target : statement.targets) result += function.expressions[target].text + "=";
    for (ExprId id = statement.value.first; id <= statement.value.root; ++id) {
      const Expr& expr = function.expressions[id];
      result += fmt::format("{}:{}:{} ", static_cast<int>(expr.kind), static_cast<int>(expr.op), expr.text);
    }
    result += '\n';
  }
  return result;
}

Number value_of(const std::string& expression) {
  return parse("TWO = 2\nfrom math import pi as PI\ndef f(accum, x=" + expression + "): return accum")
      .parameters.back()
      .default_value.value();
}

ProgramError refusal(const std::string& text) {
  try {
    parse(text);
  } catch (const ProgramError& error) {
    return error;
  }
  return {"accepted", 0, 0};
}

TEST(Parser, AccumMayStandAnywhere) {
  const Function function = parse("def scale(x, accum, /, *, gain: float = 2.5,): return accum");
  EXPECT_EQ(function.name, "scale");
  ASSERT_EQ(function.named_parameters().size(), 2U);
  EXPECT_EQ(function.named_parameters()[0].name, "x");
  EXPECT_FALSE(function.named_parameters()[0].default_value);
  EXPECT_EQ(function.named_parameters()[1].default_value, Number(2.5));
}

TEST(Parser, LayoutDoesNotMatter) {
  const std::string plain = outline("def f(accum, b):\n    y = accum + b\n    return y, b\n");
  for (const char* text : {
           "def f(accum, b):\r\n    y = accum + b\r\n    return y, b\r\n",
           "def f(accum, b):\r    y = accum + b\r    return y, b\r",
           "\xEF\xBB\xBF"
           "def f(accum, b):\n\ty = accum + b\n\treturn y, b",
           "\n\n        def f(accum, b):\n            y = accum + b\n\n  \n            return y, b\n    ",
           "def f(accum, b): y = accum + b; return y, b;",
           "def f(accum,\n  b):\n  y = accum \\\n+ b\n  return (y,  # caf\xC3\xA9\n b,)",
           "#!/usr/bin/env python\n# caf\xE9 in Latin-1\ndef f(accum, b):\n# here\n  y = (accum) + b\n  pass\n  return "
           "y, b",
           "'''Module.'''\nimport a.b, c as d\nfrom . import (e, f as g,)\n@fuse(x={1: lambda: 2})\n@other\n"
           "def f(accum: 'T', b: tuple[int, ...] | None) -> dict[str, int]:\n  r'''It's \\''' (\n'''\n"
           "  z: T\n  y: T[1, 2] = accum + b\n  return y, b\n  y = 1\n",
       }) {
    EXPECT_EQ(outline(text), plain) << text;
  }
}

TEST(Parser, NamesMayHaveAccents) {
  EXPECT_EQ(parse("def f(accum, échelle, α): return α").parameters.back().name, "α");
}

TEST(Parser, NumbersHavePythonsValues) {
  using Int = std::int64_t;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::vector<std::pair<std::string, Number>> cases = {
      {"1_000", Int{1000}},
      {"1e-6", 1e-6},
      {".5", 0.5},
      {"5.", 5.0},
      {"1_0.2_5E+1", 102.5},
      {"0xFe", Int{254}},
      {"-0o17", Int{-15}},
      {"0b1_1", Int{3}},
      {"00", Int{0}},
      {"1e999", kInfinity},
      {"1e-999", 0.0},
      {"5e-324", 5e-324},
      {"True", true},
      {"-9223372036854775808", std::numeric_limits<Int>::min()},
      {"-2**2", Int{-4}},
      {"2**-1", 0.5},
      {"2**3**2", Int{512}},
      {"2 - 3 - 4", Int{-5}},
      {"1 + 2 * 3 % 4", Int{3}},
      {"-7 // 2", Int{-4}},
      {"7 % -2", Int{-1}},
      {"-7.5 // 2", -4.0},
      {"-7.5 % 2", 0.5},
      {"4 / 2", 2.0},
      {"1 | 6 & 3 ^ 8", Int{11}},
      {"~5", Int{-6}},
      {"--1", Int{1}},
      {"1 + 1 == 2", true},
      {"True & False", false},
      {"True + True", Int{2}},
      {"TWO * PI", 2 * std::numbers::pi},
      {"math.sqrt(TWO)", std::numbers::sqrt2},
      {"float(' -Inf')", -kInfinity},
      {"int(-2.7)", Int{-2}},
      {"round(2.5)", Int{2}},
      {"max(1, abs(-3))", Int{3}},
  };
  for (const auto& [text, value] : cases) EXPECT_EQ(value_of(text), value) << text;
  EXPECT_TRUE(std::signbit(std::get<double>(value_of("-0.0"))));
}

TEST(Parser, RefusesWhatPythonWouldRaise) {
  for (const char* text : {"1_",          "1__0",          "012",         "0x",
                           "1e",          "1.2.3",         "1j",          "9223372036854775808",
                           "9**9**9",     "2**62 * 2",     "1 / 0",       "1 % 0.0",
                           "(-8) ** 0.5", "math.sqrt(-1)", "math.log(0)", "int(math.inf)",
                           "1.5 & 1",     "float('one')",  "None",        "'text'"}) {
    EXPECT_THROW(value_of(text), ProgramError) << text;
  }
}

TEST(Parser, RefusalsGiveTheLineAndTheCause) {
  struct Case {
    std::string body;
    int line;
    std::string words;
  };
  const std::vector<Case> cases = {
      {"x = accum + * 2", 2, "expected a value, but found '*'"},
      {"x = (accum\n  return x", 2, "never closed"},
      {"x = (accum]", 2, "does not match"},
      {"x = accum)", 2, "closes nothing"},
      {"x = 'text\n  return x", 2, "string is never closed"},
      {"x = accum \\ + 1", 2, "backslash"},
      {"x = accum \xE2\x88\x92 1", 2, "U+2212"},
      {"caf\xE9 = accum", 2, "not UTF-8"},
      {"x = accum\n    return x", 3, "not indented like"},
      {"x = accum", 2, "returns nothing"},
      {"x = accum\nreturn x", 2, "returns nothing"},
      {"if accum: pass", 2, "where("},
      {"for i in x: pass", 2, "'for' is not part"},
      {"return accum if x else 0", 2, "where("},
      {"return x and y", 2, "(a) & (b)"},
      {"return 0 < x < 1", 2, "chained"},
      {"accum[0] = 1", 2, "only a name"},
      {"accum.T += 1", 2, "only a name"},
      {"*a, *b = x", 2, "two targets"},
      {"return sum(dim=1, x)", 2, "without a keyword"},
      {"return accum\ndef g(accum): return accum", 3, "second function"},
      {"return accum\nprint(1)", 3, "outside the function"},
  };
  for (const auto& [body, line, words] : cases) {
    const ProgramError error = refusal("def f(accum, x):\n  " + body);
    EXPECT_THAT(error.what(), HasSubstr(words)) << body;
    EXPECT_EQ(error.line(), line) << body;
  }
  EXPECT_THAT(refusal("").what(), HasSubstr("no function"));
  EXPECT_THAT(refusal("def f(accum, x, x): return x").what(), HasSubstr("two parameters"));
  EXPECT_THAT(refusal("def f(accum, *x): return x").what(), HasSubstr("starred"));
}

TEST(Parser, TheCaretCountsCharacters) {
  const ProgramError error = refusal("def f(accum):\n\té = accum $ 2");
  EXPECT_EQ(error.column(), 12);
  EXPECT_THAT(error.what(), HasSubstr("\n   é = accum $ 2\n             ^"));
}

TEST(Parser, QuotesOnlyPartOfALongLine) {
  const std::string message =
      refusal("def f(accum): return " + repeat("accum + ", 1000) + "$" + repeat(" + 1", 1000)).what();
  EXPECT_LT(message.size(), 400U);
  const std::size_t quote = message.find('\n') + 1;
  EXPECT_EQ(message.find('$') - quote, message.find('^') - (message.find('\n', quote) + 1));
}

TEST(Parser, EachLimitIsExact) {
  const auto nested = [](int depth) {
    return "def f(accum): return " + repeat("relu(", depth) + "accum" + repeat(")", depth);
  };
  const auto chained = [](int count) { return "def f(accum): return accum" + repeat(" * -1", count); };
  const auto padded = [](int bytes) { return "def f(accum): return accum #" + std::string(bytes - 28, 'x'); };
  const auto taking = [](int count) {
    std::string text = "def f(accum";
    for (int i = 0; i < count; ++i) text += fmt::format(", x{}", i);
    return text + "): return accum";
  };
  for (const std::string& text : {nested(200), chained(4096), padded(256 * 1024), taking(32)})
    EXPECT_NO_THROW(parse(text));
  EXPECT_THAT(refusal(nested(201)).what(), HasSubstr("limit of 200"));
  EXPECT_THAT(refusal(chained(4097)).what(), HasSubstr("limit of 4096"));
  EXPECT_THAT(refusal(padded(256 * 1024 + 1)).what(), HasSubstr("limit of 256 KiB"));
  EXPECT_THAT(refusal(taking(33)).what(), HasSubstr("limit of 32"));
}

TEST(Parser, LongChainsDoNotRecurse) {
  for (const std::string& chain :
       {repeat("-", 200000) + "accum", repeat("accum**", 30000) + "2", "accum" + repeat(".abs()", 40000)}) {
    EXPECT_THAT(refusal("def f(accum): return " + chain).what(), HasSubstr("limit of 4096"));
  }
}

}  // namespace
}  // namespace epifuse
