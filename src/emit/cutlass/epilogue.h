// A Graph as visitors see it: scalar work at each (m, n, batch), with every view folded into strides.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "emit/cutlass/placement.h"
#include "ir/buffer.h"
#include "ir/problem.h"

namespace epifuse::evt {

/// A tensor among the kernel's arguments. Offset and strides count elements.
struct Access {
  Buffer buffer;
  DType dtype = DType::Float32;
  std::int64_t offset = 0;
  /// For A and B: along M or N, then K, then the batch.
  PerAxis strides{};
  /// Of the address at `offset`, by 16.
  int misalignment = 0;
  /// An identifier that nothing else has.
  std::string field;
};

/// A number among the kernel's arguments.
struct NumberField {
  /// Among the graph's numbers.
  int index = 0;
  /// The field is a double if this is floating, and else an int64_t.
  DType dtype = DType::Float32;
  std::string field;
  /// By the entry, so that it is not in the caller's struct.
  bool is_computed = false;
};

struct Store {
  NodeId value = 0;
  int access = 0;
  /// The Axes that reductions have removed, which is none for an output of the product's size.
  std::vector<int> reduced;
};

struct Epilogue {
  PerAxis sizes{};
  std::int64_t k = 0;
  Access a;
  Access b;
  std::vector<Access> accesses;
  std::vector<NumberField> numbers;
  /// C++ statements that set the computed numbers from the other fields, or return false.
  std::string computation;
  /// All are live, operands come first, and none is a view or has a shape. An Input's `index` is among `accesses` and
  /// a Number's among `numbers`. A Reduce's `dims` are Axes, never kBatch alone.
  std::vector<Node> values;
  /// A value has its output's compute type.
  std::vector<Store> stores;
};

/// `parameters` names the problem's inputs. Throws a ProgramError for what visitors cannot express, and an OperandError
/// for such operands.
Epilogue flatten(const Problem& problem, std::span<const std::string> parameters);

/// A user's name, reduced to what is harmless in a comment or after a prefix.
std::string harmless(std::string_view name);

}  // namespace epifuse::evt
