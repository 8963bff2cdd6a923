#include "ir/convert.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "ir/types.h"

namespace epifuse {
namespace {

/// A bool in memory, where any byte may stand.
struct Flag {
  std::uint8_t byte;
};

/// An 8-bit float. The codes past `kLargest` are NaN, but for infinity where the format has it.
template <int kMantissaBits, int kLargest, bool kHasInfinity>
class Float8 {
 public:
  Float8() = default;

  explicit Float8(float value) : code_(magnitude_code(std::abs(value)) | (std::signbit(value) ? kSign : 0)) {}

  explicit operator float() const {
    const float size = magnitude(code_ & ~kSign);
    return (code_ & kSign) != 0 ? -size : size;
  }

 private:
  static constexpr int kSign = 0x80;
  static constexpr int kNaN = 0x7F;
  static constexpr int kLeastExponent = 2 - (1 << (6 - kMantissaBits));

  static float magnitude(int code) {
    if (kHasInfinity && code == kLargest + 1) return std::numeric_limits<float>::infinity();
    if (code > kLargest) return std::numeric_limits<float>::quiet_NaN();
    const int binade = std::max((code >> kMantissaBits) - 1, 0);
    const int steps = code - (binade << kMantissaBits);
    return std::ldexp(static_cast<float>(steps), binade + kLeastExponent - kMantissaBits);
  }

  static int magnitude_code(float size) {
    if (std::isnan(size)) return kNaN;
    if (size >= magnitude(kLargest)) return kLargest;
    const int exponent = std::max(std::ilogb(size), kLeastExponent);
    const int steps = static_cast<int>(std::nearbyint(std::ldexp(size, kMantissaBits - exponent)));
    return ((exponent - kLeastExponent) << kMantissaBits) + steps;
  }

  std::uint8_t code_ = 0;
};

using E4M3 = Float8<3, 0x7E, false>;
using E5M2 = Float8<2, 0x7B, true>;

template <class Visitor>
void with_type(DType dtype, const Visitor& visit) {
  switch (dtype) {
      // clang-format off
    case DType::Bool: return visit(Flag{});
    case DType::UInt8: return visit(std::uint8_t{});
    case DType::Int8: return visit(std::int8_t{});
    case DType::Int16: return visit(std::int16_t{});
    case DType::Int32: return visit(std::int32_t{});
    case DType::Int64: return visit(std::int64_t{});
    case DType::Float8E4M3: return visit(E4M3{});
    case DType::Float8E5M2: return visit(E5M2{});
    case DType::Float16: return visit(Eigen::half{});
    case DType::BFloat16: return visit(Eigen::bfloat16{});
    case DType::Float32: return visit(float{});
    case DType::Float64: return visit(double{});
      // clang-format on
  }
}

/// The same value in a built-in type.
template <class T>
auto widen(T value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else if constexpr (std::is_same_v<T, Flag>) {
    return value.byte != 0;
  } else {
    return static_cast<float>(value);
  }
}

template <class To>
To saturate(double value) {
  using Limits = std::numeric_limits<To>;
  if (std::isnan(value)) return 0;
  if (value <= static_cast<double>(Limits::min())) return Limits::min();
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return static_cast<To>(value);
}

template <class To, class From>
To narrow(From value) {
  if constexpr (std::is_same_v<To, Flag>) {
    return Flag{value != 0};
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return saturate<To>(value);
  } else if constexpr (std::is_arithmetic_v<To>) {
    return static_cast<To>(value);
  } else {
    return To(static_cast<float>(value));
  }
}

// Elements move by memcpy, so that a number may be read from and written to any bytes.
template <class From, class To>
void convert_as(Elements<const void> from, Elements<void> to, std::int64_t count) {
  const auto* source = static_cast<const char*>(from.data);
  auto* target = static_cast<char*>(to.data);
  for (std::int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(static_cast<void*>(&value), source + i * from.stride * std::int64_t{sizeof(From)}, sizeof value);
    const To result = narrow<To>(widen(value));
    std::memcpy(target + i * to.stride * std::int64_t{sizeof(To)}, &result, sizeof result);
  }
}

template <class T>
constexpr DType kNumberType = std::is_same_v<T, bool>     ? DType::Bool
                              : std::is_same_v<T, double> ? DType::Float64
                                                          : DType::Int64;

template <class T>
Number load_as(const void* element, DType dtype) {
  T value{};
  convert({element, dtype}, {&value, kNumberType<T>}, 1);
  return value;
}

}  // namespace

void convert(Elements<const void> from, Elements<void> to, std::int64_t count) {
  with_type(from.dtype, [&]<class From>(From) {
    with_type(to.dtype, [&]<class To>(To) { convert_as<From, To>(from, to, count); });
  });
}

Number load_number(const void* element, DType dtype) {
  if (dtype == DType::Bool) return load_as<bool>(element, dtype);
  return is_floating(dtype) ? load_as<double>(element, dtype) : load_as<std::int64_t>(element, dtype);
}

void store_number(void* element, DType dtype, const Number& value) {
  std::visit([&]<class T>(T held) { convert({&held, kNumberType<T>}, {element, dtype}, 1); }, value);
}

Number cast(const Number& value, DType dtype) {
  std::uint64_t element = 0;
  store_number(&element, dtype, value);
  return load_number(&element, dtype);
}

}  // namespace epifuse
