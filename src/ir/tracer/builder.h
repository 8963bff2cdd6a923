// Adds nodes to a Graph by PyTorch's rules of broadcasting and promotion.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "ir/tracer/aliases.h"
#include "ir/tracer/scalars.h"
#include "ir/tracer/value.h"
#include "lang/syntax.h"

namespace epifuse::tracer {

/// PyTorch's `promote_types`.
DType promote(DType a, DType b);
/// "[4, 8]".
std::string describe(const Shape& shape);
bool has_too_many_elements(const Shape& shape);

class Builder {
 public:
  Builder(Graph& graph, bool takes_accum) : graph_(graph), scalars_(graph.numbers), takes_accum_(takes_accum) {}

  [[nodiscard]] bool takes_accum() const { return takes_accum_; }

  /// New nodes and errors point here.
  void move_to(Location where) { location_ = where; }
  /// Throws a ProgramError.
  [[noreturn]] void fail(std::string_view reason, std::string_view remedy = {}) const;
  /// Throws an OperandError that lists the operands behind `tensors`.
  [[noreturn]] void mismatch(std::string_view reason, const std::vector<Traced>& tensors) const;

  Scalars& scalars() { return scalars_; }
  Tuple tuple(std::vector<Value> items, Tuple::Kind kind = Tuple::Kind::Plain);
  /// Accounts for work that a short text can multiply, such as the pieces of a split, before it is done.
  void spend(std::size_t work);

  /// The parameter numbered `index`.
  Traced input(int index, const std::string& name, const Tensor& tensor);
  /// Lets errors describe `x` by this name, instead of the inputs behind it.
  void introduce(const Traced& x, const std::string& name);
  Traced arange(std::int64_t count);
  Traced fill(const Scalar& value, DType dtype, const Shape& shape);
  /// A number becomes a tensor of no dims.
  Traced tensor(const Term& term);

  Traced apply(Op op, const std::vector<Term>& operands);
  /// Python's operator, which gives a number if its operands are numbers.
  Term operate(Operator op, std::vector<Term> operands);
  /// `term` in the type that `op` promotes `operands` to, for a function that promotes once and then takes several ops.
  Term promoted(const Term& term, Op op, const std::vector<Term>& operands);
  /// A conversion that the program did not write, to a compute type.
  Traced convert(const Traced& x, DType dtype);
  /// A conversion that it did write.
  Traced cast(const Traced& x, DType target);
  Traced reduce(Reduction reduction, const Traced& x, const std::vector<int>& dims);
  Traced cat(const std::vector<Traced>& parts, int dim);
  /// `indices` is an int64 vector. If it `wraps`, a negative index counts from the end.
  Traced gather(const Traced& x, int dim, const Traced& indices, bool wraps);
  /// `x` with `source` at those places along `dim`. `indices` is an int64 vector.
  Traced scatter(const Traced& x, int dim, const Traced& indices, const Traced& source);
  /// `dense`, noted as the sparse weight that `parts` and `steps` describe: see NodeKind::Unpacked.
  Traced unpacked(const Traced& dense, const std::vector<Traced>& parts, const std::vector<int>& steps);
  /// PyTorch's `a @ b`. `block_scales` are A's and B's, as BlockScales describes them, or none.
  Traced matmul(const Traced& a, const Traced& b, bool fast_accum = false,
                const std::vector<Traced>& block_scales = {});
  /// PyTorch's `grouped_mm`, with `ends` for its `offs`.
  Traced grouped_matmul(const Traced& a, const Traced& b, const Traced& ends, bool fast_accum,
                        const std::vector<Traced>& block_scales = {});

  // The callers of these have checked the arguments against the shape.
  Traced reshape(const Traced& x, const Shape& shape);
  Traced permute(const Traced& x, const std::vector<int>& dims);
  Traced slice(const Traced& x, int dim, std::int64_t start, std::int64_t step, std::int64_t count);
  /// Adds leading dims as needed.
  Traced expand(const Traced& x, const Shape& shape);

  /// The same value, in memory of its own.
  Traced copy(Traced x);
  /// Notes that PyTorch would write into `x` here.
  void overwrite(const Traced& x) { aliases_.overwrite(x.memory, location_); }
  /// The node, for a use of its elements, which must not have been overwritten.
  NodeId read(const Traced& x);
  /// The first name that a node gets stays.
  void name(const Traced& x, std::string_view name);

  /// Refuses a shape beyond the limits.
  void check(const Shape& shape) const;

 private:
  Traced add(Node node);
  Traced add_view(const Traced& x, Node node);
  Traced power(const Term& base, const Term& exponent);
  Traced pointwise(Op op, const std::vector<Term>& operands);
  [[nodiscard]] DType operand_type(Op op, const std::vector<Term>& operands) const;
  /// `operands` are as the node has them.
  Traced add_product(const Traced& a, const Traced& b, const Shape& shape, const std::vector<Traced>& operands,
                     bool fast_accum, const std::vector<Traced>& block_scales = {});
  void check_factors(const Traced& a, const Traced& b) const;
  [[noreturn]] void refuse_product(const Traced& a, const Traced& b, std::string_view reason) const;
  [[nodiscard]] Shape broadcast(const std::vector<Traced>& tensors) const;

  Graph& graph_;
  Scalars scalars_;
  Aliases aliases_;
  Location location_;
  std::size_t spent_ = 0;
  /// The nodes that errors describe.
  std::map<NodeId, std::string> descriptions_;
  /// For each node, a product that it depends on, or -1.
  std::vector<NodeId> product_behind_;
  std::size_t products_ = 0;
  bool takes_accum_;
};

}  // namespace epifuse::tracer
