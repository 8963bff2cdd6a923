// A small Hopper GEMM, by hand, on which the twin itself is tested: a producer warp, a ring of multicast loads, one
// consumer warpgroup, and TMA stores. The test defines `Operand`, `Sum`, `kSwizzle`, `kKMajor` and the `kBug` to plant.
namespace epifuse::device {

constexpr int kTile = 64, kStages = 2, kCluster = 2;
constexpr int kDepth = kKMajor ? kSwizzle / sizeof(Operand) : 32;
constexpr int kTileBytes = kTile * kDepth * sizeof(Operand);
constexpr int kStaging = kStages * 2 * kTileBytes, kFull = kStaging + kTile * kTile * 4, kEmpty = kFull + 8 * kStages;

struct Params {
  TensorMap a, b, out;
  const Sum* bias;
  int columns, depth;
};

EPIFUSE_DEVICE u64 descriptor(u32 address) {
  constexpr u64 kMode = kSwizzle == 128 ? 1 : kSwizzle == 64 ? 2 : 3;
  return address >> 4 | u64{kDepth * kSwizzle >> 4} << 16 | u64{8 * kSwizzle >> 4} << 32 | kMode << 62;
}

/// `blocks` is 0 for a load that is not multicast.
EPIFUSE_DEVICE void load_tile(u32 to, const TensorMap& map, int line, int k, u32 barrier, u16 blocks) {
  constexpr int kLines = kKMajor ? kTile : kSwizzle / 2;
  for (int first = 0; first < kTile; first += kLines, to += kDepth * kSwizzle) {
    const BoxOrigin at = kKMajor ? BoxOrigin{k + (kBug == kOddOrigin), line, 0} : BoxOrigin{line + first, k, 0};
    blocks ? tma_load_multicast(to, map, at, barrier, blocks) : tma_load(to, map, at, barrier);
  }
}

EPIFUSE_DEVICE void produce(const Params& p, u32 base) {
  int turn = 0;
  for (int column = 0; column < p.columns; column += kTile) {
    for (int k = 0; k < p.depth; k += kDepth, ++turn) {
      const u32 stage = turn % kStages, full = base + kFull + 8 * stage, to = base + stage * 2 * kTileBytes;
      if (kBug != kNoWaitForEmpty) barrier_wait(base + kEmpty + 8 * stage, turn / kStages % 2 ^ 1);
      barrier_expect(full, 2 * kTileBytes + 16 * (kBug == kWrongByteCount));
      load_tile(to + 128 * (kBug == kMisalignedBox), p.a, blockIdx.x * kTile, k, full, 0);
      if (blockIdx.x % kCluster == 0) load_tile(to + kTileBytes, p.b, column, k, full, 3);
    }
  }
  for (int last = turn + kStages; turn < last && kBug != kEarlyExit; ++turn) {
    barrier_wait(base + kEmpty + 8 * (turn % kStages), turn / kStages % 2 ^ 1);
  }
}

EPIFUSE_DEVICE void multiply(Sum (&sums)[kTile / 2], const Params& p, u32 base, int& turn) {
  constexpr int kSteps = kDepth * sizeof(Operand) / 32, kStepBytes = kKMajor ? 32 : 16 * kSwizzle;
  for (int k = 0; k < p.depth; k += kDepth, ++turn) {
    const u32 stage = turn % kStages, from = base + stage * 2 * kTileBytes, lane = threadIdx.x % 32;
    if (kBug != kNoWaitForFull) barrier_wait(base + kFull + 8 * stage, turn / kStages % 2);
    if (kBug != kNoWgmmaFence) wgmma_fence();
    for (int step = 0; step < kSteps; ++step) {
      const u32 a = from + step * kStepBytes;
      wgmma<Operand, Operand, kKMajor, kKMajor>(sums, descriptor(a), descriptor(a + kTileBytes), k + step > 0);
    }
    wgmma_commit();
    wgmma_wait<kBug == kEarlyRelease>();
    if (lane < kCluster) barrier_arrive_on(base + kEmpty + 8 * stage, lane);
  }
}

EPIFUSE_DEVICE void consume(const Params& p, u32 base) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const u32 staging = base + kStaging + warp * 16 * kTile * 4 + 1024 * (kBug == kBeyondShared);
  int turn = 0;
  for (int column = 0; column < p.columns; column += kTile) {
    Sum sums[kTile / 2];
    multiply(sums, p, base, turn);
    if (kBug != kNoWaitForStore) tma_store_wait<0>();
    sync_warp();
    for (int i = 0; i < kTile / 2; i += 2) {
      const int x = i / 4 * 8 + lane % 4 * 2, y = lane / 4 + i / 2 % 2 * 8;
      const int at =
          kBug == kBeyondVector ? column + x : min(column + x, p.columns - 2) - (kBug == kOddVector && x > 0);
      const auto bias = *reinterpret_cast<const Packed<Sum, 2>*>(p.bias + at);
      store_shared(staging + (y * kTile + x) * 4, Packed<Sum, 2>{sums[i] + bias.at[0], sums[i + 1] + bias.at[1]});
    }
    if (kBug != kNoProxyFence) fence_async_shared();
    if (kBug != kNoWarpSync) sync_warp();
    if (kBug == kPeekAtNeighbour) load_shared<Sum>(staging ^ 16 * kTile * 4);
    warp_store(p.out, {column, static_cast<int>(blockIdx.x) * kTile + warp * 16, 0}, staging, cache_policy(false));
    tma_store_commit();
  }
  if (kBug != kExitWhileStoring) tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__(256, 2) __cluster_dims__(kCluster, 1, 1)
    specimen(const __grid_constant__ Params p) {
  const u32 base = shared_base();
  for (int stage = 0; stage < kStages && threadIdx.x == 0; ++stage) {
    barrier_init(base + kFull + 8 * stage, 1);
    barrier_init(base + kEmpty + 8 * stage, 4 * kCluster);
  }
  kBug == kNoClusterSync ? sync_block() : sync_cluster();
  if (kBug != kNoWaitForKernel) wait_for_previous_kernel(true);
  if (threadIdx.x < 128) {
    shrink_registers<40>();
    if (threadIdx.x == 0) produce(p, base);
  } else {
    grow_registers<kBug == kTooManyRegisters ? 224 : 216>();
    consume(p, base);
  }
}

}  // namespace epifuse::device
