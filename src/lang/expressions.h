// The parser of expressions. It recurses only at brackets, whose depth the lexer has bounded.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "lang/lexer.h"
#include "lang/syntax.h"

namespace epifuse {

/// The operator of `+=` and its kin.
std::optional<Operator> update_operator(const Token& token);

class ExpressionParser {
 public:
  /// Appends what it reads to `function.expressions`.
  ExpressionParser(TokenStream& tokens, Function& function) : tokens_(tokens), function_(function) {}

  /// One expression.
  ExprRange single();
  /// One expression, or a tuple without brackets.
  ExprRange list();
  /// Counts one operation against the limit.
  void count_operation(Location where);

 private:
  using Item = ExprId (ExpressionParser::*)();

  ExprId add(Expr expr);
  ExprId add_operation(Operator op, Location where, std::vector<ExprId> operands);
  ExprId bare_tuple(Item item);
  std::vector<ExprId> items_until(std::string_view closer, Item item);
  ExprId element();
  ExprId argument();
  ExprId index();
  ExprId expression();
  ExprId binary(int least_precedence);
  ExprId unary();
  ExprId trailers(ExprId value);
  ExprId atom();
  ExprId number(std::string_view text, Location where);
  void refuse_foreign_syntax() const;

  TokenStream& tokens_;
  Function& function_;
  std::size_t operations_ = 0;
};

}  // namespace epifuse
