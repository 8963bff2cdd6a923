#include "ir/problem.h"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "epifuse/error.h"
#include "ir/types.h"

namespace epifuse {
namespace {

constexpr std::int64_t kSizeLimit = std::int64_t{1} << 31;
/// So that the bytes of any tensor of the product's shape can be counted in 64 bits.
constexpr double kElementLimit = 0x1p60;

[[noreturn]] void refuse(const Tensor& a, const Tensor& b, std::string_view reason) {
  throw OperandError(fmt::format("cannot multiply a, which is {}, by b, which is {}: {}", describe(a.dtype, a.shape),
                                 describe(b.dtype, b.shape), reason));
}

bool is_fp8(DType dtype) { return dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2; }

bool can_multiply(DType a, DType b) {
  if (is_fp8(a)) return is_fp8(b);
  return a == b && (a == DType::Float16 || a == DType::BFloat16 || a == DType::Float32 || a == DType::Int8);
}

void insert_unit_dim(Tensor& tensor, std::ptrdiff_t dim) {
  tensor.shape.insert(tensor.shape.begin() + dim, 1);
  tensor.strides.insert(tensor.strides.begin() + dim, 0);
}

/// Makes a matrix of a vector. Its one row or column gets the stride that it would have in a packed matrix.
void make_matrix(Tensor& vector, std::ptrdiff_t unit_dim) {
  const std::int64_t stride = vector.shape[0] * vector.strides[0];
  insert_unit_dim(vector, unit_dim);
  vector.strides[unit_dim] = stride;
}

void broadcast_to(Tensor& tensor, std::size_t dim, std::int64_t size) {
  if (tensor.shape[dim] != size) tensor.strides[dim] = 0;
  tensor.shape[dim] = size;
}

void check_parts(const Tensor& a, const Tensor& tail, const Tensor& b) {
  const auto require = [&](bool holds, std::string_view need) {
    if (holds) return;
    throw OperandError(fmt::format("cannot multiply an a in the two parts {} and {} by b, which is {}: {}",
                                   describe(a.dtype, a.shape), describe(tail.dtype, tail.shape),
                                   describe(b.dtype, b.shape), need));
  };
  require(a.shape.size() == 2 && tail.shape.size() == 2 && b.shape.size() == 2, "all three must be matrices");
  require(a.dtype == tail.dtype && a.shape[0] == tail.shape[0], "the parts must have one type, and as many rows");
  require(a.shape[1] > 0 && tail.shape[1] > 0, "each part needs at least one column");
  const int step = kStepBytes / bytes_of(a.dtype);
  require(a.shape[1] % step == 0, fmt::format("the first part's columns must be a multiple of {}", step));
}

}  // namespace

Product make_product(const Tensor& a, const Tensor& b, const std::optional<Tensor>& a_tail) {
  if (a_tail) check_parts(a, *a_tail, b);
  if (!can_multiply(a.dtype, b.dtype)) {
    refuse(a, b, "both must be float16, bfloat16, float32 or int8, or each one of float8_e4m3fn and float8_e5m2");
  }
  if (a.shape.empty() || b.shape.empty()) refuse(a, b, "each needs at least one dim");

  Product product{.a = a, .b = b, .a_tail = a_tail};
  if (a.shape.size() == 1) make_matrix(product.a, 0);
  if (b.shape.size() == 1) make_matrix(product.b, 1);
  const std::size_t rank = std::max(product.a.shape.size(), product.b.shape.size());
  while (product.a.shape.size() < rank) insert_unit_dim(product.a, 0);
  while (product.b.shape.size() < rank) insert_unit_dim(product.b, 0);

  if (const std::int64_t columns = product.a.shape.back() + (a_tail ? a_tail->shape[1] : 0); columns != product.k()) {
    refuse(a, b, fmt::format("the inner sizes, {} and {}, differ", columns, product.k()));
  }
  if (std::max({product.m(), product.n(), product.k()}) >= kSizeLimit) {
    refuse(a, b, fmt::format("M, N and K must each be below 2^31 ({})", kSizeLimit));
  }
  for (std::size_t dim = 0; dim + 2 < rank; ++dim) {
    const std::int64_t left = product.a.shape[dim];
    const std::int64_t right = product.b.shape[dim];
    if (left != right && left != 1 && right != 1) {
      refuse(a, b, fmt::format("the batch sizes {} and {} do not broadcast", left, right));
    }
    product.shape.push_back(left == 1 ? right : left);
    broadcast_to(product.a, dim, product.shape.back());
    broadcast_to(product.b, dim, product.shape.back());
  }
  if (a.shape.size() > 1) product.shape.push_back(product.m());
  if (b.shape.size() > 1) product.shape.push_back(product.n());

  double elements = 1;
  for (const std::int64_t size : product.shape) elements *= static_cast<double>(std::max<std::int64_t>(size, 1));
  if (elements >= kElementLimit) refuse(a, b, "the product must have fewer than 2^60 elements");
  return product;
}

std::string describe(const Product& product) {
  const auto describe_tensor = [](const Tensor& tensor) { return describe(tensor.dtype, tensor.shape); };
  std::string a = describe_tensor(product.a);
  if (product.a_tail) a = fmt::format("({}, {})", a, describe_tensor(*product.a_tail));
  return fmt::format("{} @ {}", a, describe_tensor(product.b));
}

}  // namespace epifuse
