// Writes a script's helper functions out where they are called, since a program is one function.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "cli/script_statements.h"

namespace epifuse::cli {

/// A call becomes statements before the one that makes it: `y = 1 + twice(x)` turns into
/// `_twice1_v = x; _twice1 = _twice1_v * 2; y = 1 + _twice1`. The language has no branches, so each would run anyway.
/// The methods throw a ProgramError for a helper that cannot be written so.
class HelperInliner {
 public:
  /// The helpers are the functions among `statements`, but for `function`.
  HelperInliner(const Source& source, const TopStatement& function, const std::set<const TopStatement*>& statements);

  [[nodiscard]] bool is_helper(const TopStatement& statement) const;
  /// Constants to stand where the helper did, since that is when Python evaluates its defaults.
  std::string defaults_of(const TopStatement& helper);
  /// A line of `statement` as one physical line, or nothing if it calls no helper.
  std::optional<std::string> rewrite(Line line, const TopStatement& statement);

 private:
  struct Scope {
    const Names& locals;
    /// Goes before each of them.
    std::string prefix;
  };

  std::string expand(Line tokens, const Scope& scope, bool in_brackets = false);
  [[nodiscard]] std::string variable_name(const Token& name, const Scope& scope) const;
  /// Gives the name of the result.
  std::string inline_call(const Token& name, Line arguments, const Scope& caller);
  void bind_parameters(const Token& name, Line arguments, const Scope& caller, const Scope& callee);
  [[nodiscard]] bool calls_helper(Line tokens, std::size_t at, const Scope& scope) const;
  void hoist(const std::string& statement, const Token& where);

  const Source& source_;
  const TopStatement& function_;
  std::map<std::string_view, const TopStatement*> helpers_;
  /// The statements so far of the line that is being rewritten.
  std::string hoisted_;
  std::size_t bytes_ = 0;
  std::size_t depth_ = 0;
  int calls_ = 0;
};

}  // namespace epifuse::cli
