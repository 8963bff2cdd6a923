// Indented CUDA text.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "epifuse/tensor.h"

namespace epifuse {

/// Lines are written flush left; a line that ends in `{` indents those after it, and one that starts with `}` ends
/// that.
class Code {
 public:
  template <class... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    add(fmt::format(format, std::forward<Arguments>(arguments)...));
  }

  /// Opens `for (int name = 0; name < end; name += step)`, which is unrolled unless `is_rolled`.
  void open_loop(std::string_view name, std::string_view end, std::string_view step = "1", bool is_rolled = false);
  void close() { add("}"); }

  /// Any number of lines.
  void add(std::string_view text);
  void add(const Code& other) { text_ += other.text_; }

  bool operator==(const Code&) const = default;
  [[nodiscard]] bool empty() const { return text_.empty(); }
  /// Whether `name.` appears: whether a local of that name has to be declared first.
  [[nodiscard]] bool reads_field_of(std::string_view name) const;
  [[nodiscard]] std::string indented() const;

 private:
  std::string text_;
};

/// The name in kernels/types.cuh.
std::string_view cuda_type(DType dtype);
std::string cuda_literal(const Number& value, DType dtype);

/// A user's name as an identifier that can clash with nothing: lower-case ASCII, and then `number`.
std::string identifier(std::string_view name, int number);

}  // namespace epifuse
