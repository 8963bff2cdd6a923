// What an expression is worth while a program is traced.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/graph.h"
#include "ir/tracer/aliases.h"

namespace epifuse::tracer {

/// A Python number, with its value in this trace.
struct Scalar {
  Number value;
  /// The step of the graph's NumberProgram that computes it; nothing if it depends on the text alone.
  std::optional<int> step;
  /// A bit for each number argument that it depends on.
  std::uint64_t arguments = 0;
};

/// How a tensor relates to the products. This decides an output's type.
struct Origin {
  enum class Kind : std::uint8_t {
    Side,      ///< from inputs and constants alone
    Reduced,   ///< a reduction, or work after one
    Elements,  ///< from the product's elements
  };

  Kind kind = Kind::Side;
  /// How many of the product's elements a Reduced value was reduced from.
  std::int64_t reduced_from = 0;
};

/// A tensor: a node, and what the language knows of it beyond the graph.
struct Traced {
  NodeId node = 0;
  DType dtype = DType::Float32;
  Shape shape;
  /// Its `.dtype`: that of the input or the cast that it is a view of, and otherwise `dtype`.
  DType nominal = DType::Float32;
  /// The type that PyTorch gives it. An operand of a product is rounded to this.
  DType eager = DType::Float32;
  bool is_cast = false;
  Origin origin;
  Memory memory;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
};

/// An operand of arithmetic. Its constructors are implicit so that formulas read as formulas.
struct Term : std::variant<Scalar, Traced> {
  using variant::variant;
  Term(double value) : variant(Scalar{value}) {}
  Term(int value) : variant(Scalar{std::int64_t{value}}) {}

  [[nodiscard]] const Scalar* scalar() const { return std::get_if<Scalar>(this); }
  [[nodiscard]] const Traced* tensor() const { return std::get_if<Traced>(this); }
  /// Its value, if it is a number that depends on the text alone.
  [[nodiscard]] std::optional<double> constant() const;
  /// A tensor's type, or bool, int64 or float32 for a number.
  [[nodiscard]] DType dtype() const;
};

struct None {};
struct Ellipsis {};

/// A function, a module or a type, by its dotted name; or a method, with its tensor.
struct Symbol {
  std::string path;
  std::optional<Traced> self;
};

struct Value;

struct Tuple {
  enum class Kind : std::uint8_t {
    Plain,
    List,     ///< differs only as an index, where it would gather
    Slice,    ///< start, stop and step
    Extrema,  ///< what `max` and `min` give for one dim: the values and their indices
  };

  std::shared_ptr<const std::vector<Value>> items;
  Kind kind = Kind::Plain;
  /// How many values a walk over it visits, nested ones included.
  std::size_t weight = 1;
};

struct Value : std::variant<None, Ellipsis, std::string_view, Scalar, Traced, Symbol, Tuple> {
  using variant::variant;
  Value(const Term& term);

  template <class T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(this);
  }
};

/// For messages: "a tuple", "the float 0.5".
std::string describe(const Value& value);

}  // namespace epifuse::tracer
