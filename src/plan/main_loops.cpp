#include "plan/main_loops.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "epifuse/error.h"
#include "ir/types.h"

namespace epifuse {
namespace {

bool suits_tensor_cores(DType dtype, const Options& options) { return dtype != DType::Float32 || options.tf32; }
bool needs_promotion(DType dtype, const Options& options) { return is_fp8(dtype) && !options.fast_accum; }

// clang-format off
// Warpgroups, atoms, columns, ping-pong, blocks on one SM.
constexpr auto kWgmmaTiles = std::to_array<TileShape>({
    {2, 2, 192, true}, {2, 2, 160, true}, {2, 2, 128, true}, {2, 2, 64, true}, {2, 1, 256, true}, {2, 1, 128, true},
    {2, 2, 192}, {2, 2, 160}, {2, 2, 128}, {3, 1, 192}, {3, 1, 160}, {3, 1, 128}, {3, 1, 112}, {3, 1, 96},
    {2, 1, 256}, {2, 1, 224}, {2, 1, 192}, {2, 1, 160}, {2, 1, 144}, {2, 1, 128}, {2, 1, 96}, {2, 1, 64}, {2, 1, 32},
    {1, 1, 256}, {1, 1, 224}, {1, 1, 128}, {1, 1, 96}, {1, 1, 64}, {1, 1, 32},
    {1, 1, 128, false, 2}, {1, 1, 64, false, 2}, {1, 1, 32, false, 2},
});
// Promotion needs a second set of accumulators, and a second warpgroup in the main loop to hide it.
constexpr auto kPromotedTiles = std::to_array<TileShape>({
    {2, 2, 128}, {2, 1, 256}, {2, 1, 192}, {2, 1, 160}, {2, 1, 128}, {2, 1, 64},
    {1, 1, 256}, {1, 1, 128}, {1, 1, 64}, {1, 1, 32},
});
// A producer that gathers takes registers from the consumers, and needs one for each 16 rows.
constexpr auto kGatheringTiles = std::to_array<TileShape>({
    {2, 2, 192, true}, {2, 2, 128, true}, {2, 1, 256, true}, {2, 1, 128, true}, {3, 1, 192}, {3, 1, 128},
    {2, 1, 256}, {2, 1, 192}, {2, 1, 128}, {2, 1, 64}, {1, 1, 256}, {1, 1, 128}, {1, 1, 64}, {1, 1, 32},
});
constexpr auto kKGatheringTiles = std::to_array<TileShape>({
    {2, 2, 192, true}, {2, 2, 128, true}, {2, 1, 256, true}, {2, 1, 128, true}, {2, 2, 128},
    {2, 1, 256}, {2, 1, 192}, {2, 1, 128}, {2, 1, 64}, {1, 1, 256}, {1, 1, 128}, {1, 1, 64},
});
constexpr auto kPromotedGatheringTiles = std::to_array<TileShape>({
    {2, 1, 160}, {2, 1, 128}, {2, 1, 64}, {1, 1, 256}, {1, 1, 128}, {1, 1, 64}, {1, 1, 32},
});
constexpr auto kBlockScaledTiles = std::to_array<TileShape>({
    {2, 2, 128}, {2, 1, 256}, {3, 1, 128}, {2, 1, 192}, {2, 1, 160}, {2, 1, 128}, {2, 1, 64},
    {1, 1, 256}, {1, 1, 128}, {1, 1, 64}, {1, 1, 32},
});
constexpr auto kPortableBlockScaledTiles = std::to_array<TileShape>({
    {2, 1, 128}, {1, 1, 64, false, 2}, {1, 1, 32, false, 2}, {1, 1, 256},
});
// Sparse wgmmas are bound by shared memory, of which those of 128 rows or more read least.
constexpr auto kSparseTiles = std::to_array<TileShape>({
    {2, 2, 192, true}, {2, 3, 128, true}, {2, 2, 128, true}, {2, 2, 192}, {2, 2, 128, false, 1, true},
    {2, 1, 256, false, 1, true}, {3, 1, 192, false, 1, true}, {2, 1, 128, false, 1, true}, {1, 2, 64},
    {1, 1, 256}, {1, 1, 128}, {1, 1, 64}, {1, 1, 128, false, 2}, {1, 1, 64, false, 2},
});
constexpr auto kPromotedSparseTiles = std::to_array<TileShape>({
    {2, 2, 128}, {2, 1, 256, false, 1, true}, {2, 1, 128, false, 1, true}, {1, 1, 256}, {1, 1, 128}, {1, 1, 64},
    {1, 1, 128, false, 2}, {1, 1, 64, false, 2},
});
// With few rows decoding is the work, and it takes several warps on each scheduler to hide its latencies.
constexpr auto kDecodingTiles = std::to_array<TileShape>({
    {2, 2, 128, false, 1, true}, {2, 1, 256, false, 1, true}, {2, 1, 128, false, 1, true}, {3, 1, 192, false, 1, true},
    {1, 1, 128, false, 2}, {1, 1, 64}, {1, 1, 64, false, 2}, {1, 1, 64, false, 3}, {1, 1, 64, false, 4},
});
constexpr auto kPortableTiles = std::to_array<TileShape>({
    {2, 2, 128}, {1, 2, 128, false, 2}, {2, 1, 128}, {1, 2, 64, false, 2}, {1, 1, 64, false, 2},
    {1, 1, 32, false, 2}, {2, 1, 256}, {1, 1, 256},
});
// clang-format on

constexpr Skeleton kHopper{.name = "hopper", .has_tma = true, .is_warp_specialised = true};
constexpr Skeleton kPortable{.name = "portable"};

constexpr DeviceClass kTmaProducer{"tma_producer.cuh", "TmaProducer"};
constexpr DeviceClass kGatherProducer{"gather_producer.cuh", "GatherProducer"};
constexpr DeviceClass kSparseProducer{"sparse_loop.cuh", "SparseProducer"};
constexpr DeviceClass kWgmmaMultiplier{"wgmma_multipliers.cuh", "WgmmaMultiplier"};
constexpr DeviceClass kPromotingMultiplier{"wgmma_multipliers.cuh", "PromotingMultiplier"};

constexpr auto kMainLoops = std::to_array<MainLoop>({
    {.skeleton = kHopper,
     .takes = suits_tensor_cores,
     .scales_blocks = true,
     .producer = {"block_scaled_loop.cuh", "ScaleProducer"},
     .multiplier = {"block_scaled_loop.cuh", "ScalingMultiplier"},
     .producer_registers = 40,
     .tiles = kBlockScaledTiles,
     .widest_wgmma = 192,
     .has_fresh_sums = true,
     .slowness = 1.2},
    {.skeleton = kPortable,
     .takes = suits_tensor_cores,
     .scales_blocks = true,
     .multiplier = {"portable.cuh", "MmaMultiplier"},
     .tiles = kPortableBlockScaledTiles,
     .has_fresh_sums = true,
     .widens_fp8 = true,
     .slowness = 4},
    {.skeleton = kHopper,
     .takes = needs_promotion,
     .gathers_rows = true,
     .producer = kGatherProducer,
     .multiplier = kPromotingMultiplier,
     .producer_registers = 56,
     .tiles = kPromotedGatheringTiles,
     .widest_wgmma = 192,
     .has_fresh_sums = true,
     .slowness = 1.18},
    {.skeleton = kHopper,
     // Only TMA rounds float32 to tf32.
     .takes = [](DType dtype, const Options& /*options*/) { return dtype != DType::Float32; },
     .gathers_rows = true,
     .producer = kGatherProducer,
     .multiplier = kWgmmaMultiplier,
     .producer_registers = 56,
     .tiles = kGatheringTiles,
     .widest_wgmma = 256},
    {.skeleton = kHopper,
     .takes = [](DType dtype, const Options& /*options*/) { return bytes_of(dtype) == 2; },
     .gathers_rows = true,
     .gathers_along_k = true,
     .producer = {"gather_k_producer.cuh", "GatherKProducer"},
     .multiplier = kWgmmaMultiplier,
     .producer_registers = 56,
     .tiles = kKGatheringTiles,
     .widest_wgmma = 256},
    {.skeleton = kHopper,
     .takes = needs_promotion,
     .producer = kSparseProducer,
     .multiplier = {"sparse_loop.cuh", "PromotingSparseMultiplier"},
     .tiles = kPromotedSparseTiles,
     .widest_wgmma = 128,
     .has_fresh_sums = true,
     .slowness = 1.6,
     .wgmma_a = WgmmaA::Sparse},
    {.skeleton = kHopper,
     .takes = suits_tensor_cores,
     .producer = kSparseProducer,
     .multiplier = {"sparse_loop.cuh", "SparseMultiplier"},
     .tiles = kSparseTiles,
     .widest_wgmma = 256,
     .wgmma_a = WgmmaA::Sparse},
    {.skeleton = kHopper,
     .takes = needs_promotion,
     .producer = kTmaProducer,
     .multiplier = kPromotingMultiplier,
     .tiles = kPromotedTiles,
     .widest_wgmma = 192,
     .has_fresh_sums = true,
     .slowness = 1.18},
    {.skeleton = kHopper,
     .takes = suits_tensor_cores,
     .producer = kTmaProducer,
     .multiplier = kWgmmaMultiplier,
     .tiles = kWgmmaTiles,
     .widest_wgmma = 256},
    {.skeleton = kPortable,
     .takes = suits_tensor_cores,
     .multiplier = {"portable.cuh", "MmaMultiplier"},
     .tiles = kPortableTiles,
     .widens_fp8 = true,
     .slowness = 1.35},
    {.skeleton = kPortable,
     .takes = [](DType /*dtype*/, const Options& /*options*/) { return true; },
     .multiplier = {"portable.cuh", "FmaMultiplier"},
     .tiles = kPortableTiles,
     .slowness = 8.1},
});

constexpr MainLoop kDecodingLoop{.skeleton = kHopper,
                                 .producer = {"decoding_producer.cuh", "DecodingProducer"},
                                 .multiplier = {"decoding_multiplier.cuh", "DecodingMultiplier"},
                                 .tiles = kDecodingTiles,
                                 .widest_wgmma = 256,
                                 .wgmma_a = WgmmaA::Registers};

}  // namespace

const MainLoop& decoding_main_loop() { return kDecodingLoop; }

const MainLoop& choose_main_loop(const Product& product, const GpuFacts& gpu, const Options& options,
                                 bool has_sparse_b) {
  if (options.backend == Backend::Hopper && gpu.capability != 90) {
    throw DeviceError(
        fmt::format("the hopper back end needs an sm_90a GPU, and this is {}: use backend \"auto\"", gpu.arch()));
  }
  const bool allows_wgmma = gpu.capability == 90 && options.backend != Backend::Portable;
  return *std::ranges::find_if(kMainLoops, [&](const MainLoop& main_loop) {
    if (main_loop.wgmma_a == WgmmaA::Sparse && !has_sparse_b) return false;
    return (allows_wgmma || main_loop.widest_wgmma == 0) && main_loop.takes(product.a_type(), options) &&
           main_loop.scales_blocks == product.has_block_scales() &&
           (!main_loop.gathers_rows ||
            (product.gathered && main_loop.gathers_along_k == (product.ragged == Ragged::K)));
  });
}

DeviceClass scheduler_for(Ragged ragged) {
  if (ragged == Ragged::None) return {"scheduler.cuh", "StaticScheduler"};
  return {"group_schedulers.cuh", ragged == Ragged::Rows ? "RaggedRowsScheduler" : "RaggedKScheduler"};
}

DType multiplied_type(const MainLoop& main_loop, DType dtype) {
  return main_loop.widens_fp8 && is_fp8(dtype) ? DType::Float16 : dtype;
}

}  // namespace epifuse
