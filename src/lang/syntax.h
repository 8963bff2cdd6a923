// The syntax tree of a program. It is flat, so that no walk over it recurses, however long a chain of operators is.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "epifuse/tensor.h"
#include "lang/source.h"

namespace epifuse {

enum class Operator : std::uint8_t {
  // clang-format off
  Add, Subtract, Multiply, Divide, FloorDivide, Remainder, Power, And, Or, Xor, ShiftLeft, ShiftRight,
  Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual,
  Plus, Minus, Invert, MatMul,
  // clang-format on
};

/// A position in `Function::expressions`.
using ExprId = int;

enum class ExprKind : std::uint8_t {
  Number,     ///< `number`
  String,     ///< `text`
  None,       ///< also an omitted part of a slice
  Ellipsis,   ///< `...`
  Name,       ///< `text`
  Attribute,  ///< `operands[0].text`
  Operation,  ///< `op` on one or two operands
  Tuple,      ///< the operands, in round brackets or none
  List,       ///< the operands, in square brackets
  Starred,    ///< `*operands[0]`, in a tuple, a list or a call
  Keyword,    ///< `text=operands[0]`, in a call
  Call,       ///< `operands[0]` called with the rest
  Subscript,  ///< `operands[0][operands[1]]`
  Slice,      ///< `operands[0]:operands[1]:operands[2]`
};

struct Expr {
  ExprKind kind = ExprKind::None;
  Location location;
  std::vector<ExprId> operands;
  std::string text;
  Number number;
  Operator op = Operator::Add;
};

/// One whole expression: the entries from `first` to `root`, in the order in which Python evaluates them.
struct ExprRange {
  ExprId first = 0;
  ExprId root = 0;
};

enum class StatementKind : std::uint8_t {
  Assign,  ///< `targets[0] = targets[1] = value`; a bare expression has no targets
  Update,  ///< `targets[0] op= value`
  Return,
};

struct Statement {
  StatementKind kind = StatementKind::Assign;
  Location location;
  /// Names, or tuples and lists of targets, of which one may be starred.
  std::vector<ExprId> targets;
  Operator op = Operator::Add;
  ExprRange value;
};

struct Parameter {
  std::string name;
  std::optional<Number> default_value;
  Location location;
};

struct Function {
  std::shared_ptr<const Source> source;
  std::string name;
  /// In order. `accum` is not among them: it is short for two leading parameters, a and b, and their product.
  std::vector<Parameter> parameters;
  /// How many parameters `accum` has added, which the text cannot name: 2 or 0.
  int implicit_parameters = 0;
  /// Of the function's name.
  Location location;

  /// `import torch.nn.functional as F` maps "F" to "torch.nn.functional".
  std::map<std::string, std::string, std::less<>> imports;
  /// Operands come before their users, and each has one user.
  std::vector<Expr> expressions;
  /// The assignments outside the `def`.
  std::vector<Statement> constants;
  /// The last statement, and no other, is a Return.
  std::vector<Statement> body;

  [[nodiscard]] std::span<const Parameter> named_parameters() const {
    return std::span(parameters).subspan(implicit_parameters);
  }
};

}  // namespace epifuse
