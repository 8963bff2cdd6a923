// What must hold of every plan, whatever the cost model prefers.
#include "plan/plan.h"

#include <gtest/gtest.h>

#include <set>

#include "compiler/compiler.h"
#include "lowered.h"

namespace epifuse {
namespace {

Lowered eight_in_and_out() {
  return Lowered(
      "return accum + x0, accum + x1, accum + x2, accum + x3, accum + x4, accum + x5, accum + x6, accum + x7",
      std::vector<Input>(8, layout({512, 768})));
}

void expect_sound_offers(const Lowered& lowered, const GpuFacts& gpu, const Options& options) {
  const Analysis analysis = analyse(lowered.problem, lowered.cells, gpu, options);
  std::set<std::string> labels;
  for (const Config& config : offered_configs(analysis)) {
    const std::string label = label_of(analysis, config);
    SCOPED_TRACE(gpu.name + " " + label);
    EXPECT_TRUE(labels.insert(label).second);
    for (const GemmPlan& gemm : make_plan(analysis, config).gemms) {
      // The driver keeps 1 KiB for each block, and its figure allows for only one.
      EXPECT_LE((gemm.shared.bytes + 1024) * config.blocks_per_sm, gpu.shared_bytes + 1024);
      EXPECT_GE(gemm.staging.slots, 1);
      EXPECT_GE(gemm.blocks, 1);
      EXPECT_LE(gemm.blocks, analysis.sms * config.blocks_per_sm);
    }
  }
  EXPECT_FALSE(labels.empty()) << gpu.name;
}

TEST(Plan, EveryOfferFitsAndHasALabelOfItsOwn) {
  constexpr std::int64_t kLargest = (std::int64_t{1} << 31) - 1;
  const char* widest_window = "return accum.view(512, 3, 256).softmax(-1)";
  const std::vector<Lowered> programs = {
      eight_in_and_out(),
      Lowered(widest_window),
      Lowered(widest_window, layout({512, 64}, DType::Float32), layout({64, 768}, DType::Float32)),
      Lowered(widest_window, layout({512, 64}, DType::Float8E4M3), layout({64, 768}, DType::Float8E4M3)),
      Lowered("return accum.sum(0)", layout({3, 8192}), layout({8192, 40})),
      Lowered("return accum", layout({kLargest, 8}), layout({8, 8})),
      Lowered("return accum", layout({8, 8}), layout({8, kLargest})),
  };
  for (const char* arch :
       {"sm_80", "sm_86", "sm_87", "sm_89", "sm_90a", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"}) {
    for (const int max_sms : {0, 1}) {
      Options options;
      options.max_sms = max_sms;
      for (const Lowered& program : programs) expect_sound_offers(program, typical_gpu(arch), options);
    }
  }
}

TEST(Plan, NoKernelHasMoreBlocksThanMaxSms) {
  Options options;
  options.max_sms = 3;
  const Lowered repacked("return accum.sum(0)", layout({512, 255}), layout({255, 4096}));
  const Executable executable = Compiler(repacked.problem, options).build(typical_gpu("sm_90a"));
  ASSERT_EQ(executable.launches.size(), 3);
  for (const KernelLaunch& launch : executable.launches) EXPECT_LE(launch.blocks, 3) << launch.name;
}

TEST(Plan, OutputsTakeTheSlotsOfInputs) {
  const Lowered lowered = eight_in_and_out();
  const Analysis analysis = analyse(lowered.problem, lowered.cells, typical_gpu("sm_90a"), {});
  int wholly_staged = 0;
  for (const Config& config : offered_configs(analysis)) {
    const Staging staging = plan_staging(analysis, analysis.gemms[0], config).segments[0];
    if (staging.boxes.size() < 16) continue;
    ++wholly_staged;
    EXPECT_EQ(staging.slot_bytes, staging.fetched_bytes) << label_of(analysis, config);
  }
  EXPECT_GT(wholly_staged, 0);
}

}  // namespace
}  // namespace epifuse
