#include "api/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <vector>

#include "ir/types.h"

namespace epifuse {
namespace {

/// The addresses are never read.
Tensor at(std::int64_t offset, const Shape& shape, const Shape& strides, DType dtype = DType::Float16) {
  const std::uintptr_t address = (std::uintptr_t{1} << 44) + offset * bytes_of(dtype);
  return {reinterpret_cast<void*>(address), dtype, shape, strides};  // NOLINT(performance-no-int-to-ptr)
}

std::vector<std::int64_t> every_byte(const Tensor& tensor) {
  std::vector<std::int64_t> bytes;
  for (std::int64_t element = 0; element < element_count(tensor.shape); ++element) {
    auto address = reinterpret_cast<std::int64_t>(tensor.data);
    std::int64_t rest = element;
    for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
      address += rest % tensor.shape[dim] * tensor.strides[dim] * bytes_of(tensor.dtype);
      rest /= tensor.shape[dim];
    }
    for (int byte = 0; byte < bytes_of(tensor.dtype); ++byte) bytes.push_back(address + byte);
  }
  return bytes;
}

Tensor random_tensor(std::mt19937& random) {
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  Tensor tensor = at(between(-9, 9), {}, {}, std::array{DType::Int8, DType::Float16, DType::Float32}[between(0, 2)]);
  for (int rank = between(0, 3); rank > 0; --rank) {
    tensor.shape.push_back(between(0, 20) == 0 ? 0 : between(1, 5));
    tensor.strides.push_back(between(-14, 14));
  }
  return tensor;
}

Overlap answer(bool overlaps) { return overlaps ? Overlap::Yes : Overlap::No; }

TEST(Overlap, AgreesWithListingTheBytes) {
  std::mt19937 random(1);
  for (int round = 0; round < 20000; ++round) {
    const Tensor first = random_tensor(random);
    const Tensor second = random_tensor(random);
    const std::vector<std::int64_t> bytes = every_byte(first);
    const std::set distinct(bytes.begin(), bytes.end());
    const bool shared = std::ranges::any_of(every_byte(second), [&](auto byte) { return distinct.contains(byte); });
    ASSERT_EQ(overlap(first, second), answer(shared)) << "round " << round;
    ASSERT_EQ(self_overlap(first), answer(distinct.size() < bytes.size())) << "round " << round;
  }
}

TEST(Overlap, SlicesOfAVastBufferAreDecided) {
  constexpr std::int64_t kRows = 1 << 30;
  const Tensor left = at(0, {kRows, 500}, {1001, 1});
  EXPECT_EQ(overlap(left, at(500, {kRows, 501}, {1001, 1})), Overlap::No);
  EXPECT_EQ(overlap(left, at(499, {kRows, 501}, {1001, 1})), Overlap::Yes);
  EXPECT_EQ(overlap(left, at(500, {501, kRows / 3}, {1, 3003})), Overlap::No);
  EXPECT_EQ(overlap(at(0, {kRows, 500}, {1000, 2}), at(1, {kRows, 500}, {1000, 2})), Overlap::No);
  EXPECT_EQ(overlap(at(0, {kRows}, {6}), at(1, {kRows}, {10})), Overlap::No);
  EXPECT_EQ(self_overlap(left), Overlap::No);
  EXPECT_EQ(self_overlap(at(0, {kRows, 1002}, {1001, 1})), Overlap::Yes);
}

TEST(Overlap, SearchGivesUpRatherThanHang) {
  // The strides are so alike that no sum of them lies halfway between two multiples, but only trying them shows it.
  Shape strides;
  for (std::int64_t dim = 0; dim < 8; ++dim) strides.push_back((1 << 24) + dim * dim * 37 + dim);
  const Tensor tensor = at(0, Shape(8, 30), strides, DType::Int8);
  EXPECT_EQ(overlap(tensor, at((std::int64_t{241} << 23), {}, {}, DType::Int8)), Overlap::TooHard);
}

TEST(Overlap, SameElementsInAnyShape) {
  const Tensor matrix = at(0, {4, 6}, {6, 1});
  EXPECT_TRUE(same_elements(matrix, at(0, {24}, {1})));
  EXPECT_TRUE(same_elements(matrix, at(0, {6, 1, 4}, {1, 99, 6}, DType::BFloat16)));
  EXPECT_FALSE(same_elements(matrix, at(0, {4, 6}, {7, 1})));
  EXPECT_FALSE(same_elements(matrix, at(0, {4, 6}, {-6, 1})));
  EXPECT_FALSE(same_elements(matrix, at(0, {12}, {1}, DType::Float32)));
}

}  // namespace
}  // namespace epifuse
