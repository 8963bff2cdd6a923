// The shape of lowered programs. The acceptance cases check their numbers.
#include <gtest/gtest.h>

#include <algorithm>

#include "lowered.h"

namespace epifuse {
namespace {

const std::vector<Segment>& segments_of(const Lowered& lowered) {
  EXPECT_EQ(lowered.cells.gemms.size(), 1);
  return lowered.cells.gemms.at(0).segments;
}

TEST(Lower, SwiGluIsOneSegmentOfTwoTaps) {
  for (const char* body :
       {"g, u = accum.chunk(2, -1)\n  return silu(g) * u", "return accum[:, ::2] * accum[:, 1::2]"}) {
    const Lowered lowered(body);
    ASSERT_EQ(segments_of(lowered).size(), 1) << body;
    EXPECT_EQ(segments_of(lowered)[0].taps.size(), 2) << body;
  }
}

TEST(Lower, RopeAfterANormHasOneWindow) {
  const Lowered lowered(
      "h = accum.view(512, 6, 128)\n  a, b = (h * rsqrt(h.square().mean(-1, keepdim=True))).chunk(2, -1)\n"
      "  return torch.cat([a * x0 - b * x1, b * x0 + a * x1], -1)",
      {layout({512, 1, 64}), layout({512, 1, 64})});
  ASSERT_EQ(segments_of(lowered).size(), 1);
  EXPECT_EQ(std::ranges::count(segments_of(lowered)[0].body.cells, CellKind::Window, &Cell::kind), 1);
  EXPECT_TRUE(lowered.cells.temporaries.empty());
}

TEST(Lower, UnequalQkvIsOnePassOfThreeSegments) {
  EXPECT_EQ(segments_of(Lowered("q, k, v = accum.split([512, 192, 64], -1)\n  return q * 2, relu(k), v")).size(), 3);
}

TEST(Lower, UnusedInputsAreNeverLoaded) {
  const Lowered lowered("unused = accum * x0\n  return accum + x1", {layout({768}), layout({768})});
  std::vector<int> loaded;
  for (const Cell& cell : segments_of(lowered)[0].body.cells) {
    if (cell.kind == CellKind::Load) loaded.push_back(cell.buffer.index);
  }
  EXPECT_EQ(loaded, std::vector{3});
}

TEST(Lower, MainstreamFormsNeedNoTemporary) {
  for (const char* body : {"return gelu(accum + x0), accum.T", "return accum.view(2, 256, 6, 128).permute(0, 2, 1, 3)",
                           "return accum.view(512, 6, 128).softmax(-1)", "return accum.view(512, 6, 128).amax(-1)",
                           "return torch.stack([accum, accum * x0], -1)", "return accum[100:, 8:]"}) {
    EXPECT_TRUE(Lowered(body, {layout({768})}).cells.temporaries.empty()) << body;
  }
}

TEST(Lower, WideReductionsStoreOnlyPartials) {
  const Lowered lowered("return accum.sum(0), accum.logsumexp(1), accum.amax()");
  EXPECT_EQ(segments_of(lowered)[0].partials.size(), 3);
  EXPECT_TRUE(segments_of(lowered)[0].body.stores.empty());
}

TEST(Lower, RowsThatPassTwoToThe31StayInBatches) {
  const Lowered lowered("return accum", layout({3, std::int64_t{1} << 30, 8}), layout({8, 8}));
  EXPECT_EQ(lowered.cells.gemms.at(0).row_digits, 2);
  EXPECT_EQ(lowered.cells.gemms.at(0).first_tiled, 1);
}

}  // namespace
}  // namespace epifuse
