// Descriptions of memory that the caller owns.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

namespace epifuse {

enum class DType : std::uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float8E4M3,
  Float8E5M2,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

using Shape = std::vector<std::int64_t>;

struct Device {
  enum class Kind : std::uint8_t { Cpu, Cuda };

  Kind kind = Kind::Cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A strided view. Strides count elements, and may be zero or negative.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::Float32;
  Shape shape;
  Shape strides;
  Device device;
};

/// A Python number.
using Number = std::variant<bool, std::int64_t, double>;

/// What a parameter of a program receives. `std::monostate` asks for the parameter's default.
using Input = std::variant<std::monostate, Tensor, Number>;

}  // namespace epifuse
