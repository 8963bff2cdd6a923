// Turns a Recipe's links into multiply-adds on pairs of 16-bit floats, where those round as the links do.
#pragma once

#include <optional>

#include "plan/recipe.h"

namespace epifuse {

/// Both 16-bit types hold every whole number up to this.
constexpr int kLargestExactInteger = 256;

/// Each of `count` codes has the value `least` + (code ^ `flip`).
struct IntegerCode {
  int count = 0;
  int flip = 0;
  double least = 0;
};

/// Sets the recipe's fields from `mask` on. `code` is for an Integer.
void plan_pair_arithmetic(const Decoding& decoding, const std::optional<IntegerCode>& code, DType dtype,
                          Recipe& recipe);

}  // namespace epifuse
