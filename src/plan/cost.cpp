#include "plan/cost.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "ir/types.h"
#include "plan/block_scales.h"
#include "plan/groups.h"
#include "plan/schedule.h"
#include "plan/staging.h"

namespace epifuse {
namespace {

// All in nanoseconds, fitted to bench/configurations.py's timings on an H100. A line is 128 bytes.

// A step of the main loop takes as long as the slowest of these.
constexpr double kPerTensorClock = 0.564;
constexpr double kPerSharedLine = 0.33;
/// What a line that cp.async writes costs shared memory, beside one that TMA does.
constexpr double kGatheredLineOfA = 3;
constexpr double kGatheredLineOfB = 4.5;
constexpr double kPerL2Line = 1.4;
/// The two SMs of a TPC share the port through which their lines arrive, multicast or not. Filling a line past the end
/// of A with zeros takes longer than loading it.
constexpr double kPerDeliveredLine = 0.47;
constexpr double kPerZeroedLine = 0.91;
/// What a line past the end of B costs beyond a loaded one.
constexpr double kPerZeroedColumn = 0.3;
constexpr double kLoadLatency = 875;
constexpr double kShortestStep = 112;
/// A ring whose loads run only this far ahead costs this share of the time, and one twice as deep a quarter of that.
constexpr double kShortLead = 580;
constexpr double kShortLeadLoss = 0.05;
/// The same if no epilogue runs beside the main loop, to delay its loads.
constexpr double kShortLeadLossAlone = 0.015;
/// Blocks that decode on one SM cover each other's waits, unless they have only two stages.
constexpr double kTwoStagesLoss = 0.1;
/// What is left of the L2 reads that neighbouring blocks have in common, and what lines cost that start off a sector.
constexpr double kMergedLine = 0.5;
constexpr double kMisalignedLine = 2.44;
/// Lines of the larger operand are slower still, even if L2 has them already, so a cluster should share that one. This
/// limit shows before it binds: it blends with the others by a norm of this order.
constexpr double kPerStreamedLineOfA = 2.0;
constexpr double kPerStreamedLineOfB = 2.7;
constexpr double kSharpness = 6;

// A main loop that decodes its weights. A scheduler issues this share of its slots with one warp, and with many.
constexpr double kIssueRateAlone = 0.54;
constexpr double kBestIssueRate = 0.8;
/// A lone warpgroup's second 64 columns count as this share of another warp.
constexpr double kSecondPart = 0.25;
/// Beside the decoding itself: the reads of codes and parameters, and a share of a multiplication.
constexpr double kSlotsAroundAPair = 2;
/// Warpgroups that wait for the same stages stall together.
constexpr double kTeamSlowness = 1.1;
/// The share of the tensor cores' time in which decoding stands still.
constexpr double kTensorShareOfDecoding = 0.65;

/// Block scales for each column take a load and a multiplication for each sum.
constexpr double kColumnScales = 1.45;

// A tile's epilogue.
constexpr double kEpilogueStart = 350;
constexpr double kPerIssueAlone = 0.7;
constexpr double kPerIssueInPairs = 0.5;
/// TMA takes as long over a box's short line as over a full one.
constexpr double kPerBoxLine = 1.1;
constexpr double kPerChunk = 40;
constexpr double kPerChunkWithOneSlot = 400;
constexpr double kPerRefill = 280;
constexpr double kPerUnstagedFragment = 500;
/// Plain accesses use shared memory's port, once for each row of a warp, and so hold up the main loop beside them.
constexpr double kStolenByUnstagedFragment = 65;
constexpr double kPerMissingRegister = 0.06;
/// When warpgroups share a tile, the tensor cores also idle while the main loop drains and starts again.
constexpr double kRestart = 200;
/// With ragged rows they also wait for the next tile's place in the list.
constexpr double kRaggedRestart = 1500;
/// The share of an epilogue that still shows in ping-pong.
constexpr double kUnhidden = 0.07;

/// For each sum of a tile that is transposed back.
constexpr double kPerTransposedSum = 0.04;

// Adding up a split tile.
constexpr double kGatherStart = 1300;
constexpr double kPerSplit = 200;
constexpr double kPerGatheredByte = 0.0115;

// At the power cap energy is time, however the work is spread over the SMs.
constexpr double kEnergyPerTensorClock = 0.364;
constexpr double kEnergyPerSharedLine = 0.192;
constexpr double kEnergyPerL2Line = 0.15;
/// A sparse weight's values come in half lines. Tiles that take fewer of them for their area are faster by about this.
constexpr double kEnergyPerSparseColumn = 0.25;
constexpr double kEnergyPerIssue = 0.29;
/// A line of an epilogue's box passes L2 and shared memory, and a short one costs as much as a full one.
constexpr double kEnergyPerBoxLine = kEnergyPerL2Line + kEnergyPerSharedLine;
constexpr double kEnergyPerMemoryByte = 4.9e-5;

constexpr double kMemoryBytesPerNanosecond = 3070;
/// What a byte of a table that many tiles read costs, beside one from memory.
constexpr double kRereadByte = 0.2;
/// Nobody knows how full the last wave of ragged rows is. It costs this share of a tile, which favours short tiles.
constexpr double kRaggedTail = 0.08;
constexpr double kLaunch = 1210;
constexpr double kClusterLaunch = 300;
/// Blocks that leave room for the next kernel's let it start early.
constexpr double kEarlyStart = 500;
/// The same if all of the next kernel's blocks fit.
constexpr double kWholeEarlyStart = 1400;

bool is_misaligned(const OperandPlan& operand) {
  const auto size = [](const std::vector<BoxView>& sources) {
    return sources[0].inner.count * sources[0].middle.count;
  };
  return std::ranges::max(operand.by_segment[0].by_stretch, {}, size)[0].middle.stride * bytes_of(operand.dtype) % 32 !=
         0;
}

/// What the epilogues read of tables, such as RoPE's, which come from L2 anew for each tile.
double reread_bytes(const GemmLayout& layout) {
  double bytes = 0;
  for (std::size_t i = 0; i < layout.traffic.size(); ++i) {
    const AxisLayout& columns = layout.columns[i];
    const double cells =
        real(layout.rows.outer_count * layout.rows.inner_count) * real(columns.outer_count * columns.inner_count);
    for (const Transfer& transfer : layout.traffic[i].transfers) {
      if (transfer.is_broadcast && !transfer.is_store) bytes += cells * transfer.cell_bytes();
    }
  }
  return bytes;
}

/// Whether a main loop that decodes takes at most half of each SM. The next kernel's blocks then start early, and
/// evenly.
bool decodes_in_half(const Analysis& analysis, const Config& config, const Schedule& schedule) {
  if (!can_spare_half(analysis) || config.blocks_per_sm % 2 != 0) return false;
  return 2 * std::min(schedule.items, schedule.workers) <= std::int64_t{analysis.sms} * config.blocks_per_sm;
}

/// On the busiest SM. Blocks start on whichever SMs the kernel before leaves first, so some SMs get more than their
/// share. That costs time if an SM is the limit, as it is in decoding.
double blocks_at_once(const Analysis& analysis, const Config& config, const Schedule& schedule) {
  const int room = config.blocks_per_sm / (decodes_in_half(analysis, config, schedule) ? 2 : 1);
  const double crowding = analysis.decodes() ? 2 : 1;
  return std::min<double>(room, std::ceil(crowding * real(schedule.items) / analysis.sms));
}

class GemmCost {
 public:
  GemmCost(const Analysis& analysis, const GemmLayout& layout, const Config& config)
      : analysis_(analysis),
        layout_(layout),
        config_(config),
        schedule_(make_schedule(analysis, layout, config)),
        sms_(analysis.sms),
        epilogue_bytes_(layout.epilogue_bytes - (1 - kRereadByte) * reread_bytes(layout)),
        real_rows_(std::min<double>(config.loaded_rows, real(layout.rows.inner_count))),
        blocks_at_once_(blocks_at_once(analysis, config, schedule_)) {
    if (analysis.main_loop->swaps()) epilogue_ = kPerTransposedSum * config.loaded_rows * config.columns;
    if (analysis.decodes()) pair_cost_ = pair_cost(analysis.decodings[0], analysis.recipe);
    if (analysis.main_loop->scales_blocks && columns_in_a_run(analysis, config) == 1) scaling_slowness_ = kColumnScales;
    const StagingPlan staging = plan_staging(analysis, layout, config);
    for (std::size_t i = 0; i < layout.traffic.size(); ++i) {
      const std::int64_t tiles = schedule_.segment_starts[i + 1] - schedule_.segment_starts[i];
      add_epilogue(layout.traffic[i], staging.segments[i], staging.slots, real(tiles) / real(schedule_.column_tiles));
    }
  }

  /// Time on the busiest SM, memory and energy each bound it, and blend where they are close. Nothing overlaps adding
  /// up the splits.
  [[nodiscard]] double nanoseconds() const {
    const double bytes = schedule_.operand_bytes + epilogue_bytes_;
    const auto cube = [](double value) { return value * value * value; };
    const double work =
        std::cbrt(cube(critical_path()) + cube(bytes / kMemoryBytesPerNanosecond) + cube(energy(bytes)));
    const double tail = layout_.rows.is_ragged ? kRaggedTail * real(analysis_.steps) * step() : 0;
    return work * (1 + stalls()) + tail + draining() + gathering() + kLaunch +
           (config_.cluster() > 1 ? kClusterLaunch : 0) - early_start();
  }

 private:
  void add_epilogue(const Traffic& traffic, const Staging& staging, int slots, double share) {
    const double cells = config_.rows() * staging.tap_width;
    const double issues = cells * (traffic.cost + 1) / 128;
    const int missing_registers = std::max(0, traffic.registers + 8 - spare_registers(config_));
    const int chunks = config_.atoms * staging.tap_width / staging.chunk_columns;
    const double per_issue = config_.warpgroups_in_tile() == 1 ? kPerIssueAlone : kPerIssueInPairs;
    double time = kEpilogueStart + issues * per_issue * (1 + kPerMissingRegister * std::min(missing_registers, 48));
    for (const PlacedBox& box : staging.boxes) {
      const Transfer& transfer = *box.transfer;
      const int line_cells = transfer.is_transposed ? kFragmentSide : staging.chunk_columns;
      const double lines = cells / std::min(line_cells, kSwizzleBytes / transfer.cell_bytes());
      time += lines * kPerBoxLine * (transfer.is_broadcast ? kRereadByte : 1);
      box_lines_ += share * lines;
    }
    time += chunks * kPerChunk;
    if (slots == 1 && std::ranges::any_of(traffic.transfers, &Transfer::by_tma)) time += chunks * kPerChunkWithOneSlot;
    if (staging.fetched_bytes > 0) time += std::max(0, chunks - slots) * kPerRefill;
    // Each fragment waits for what is not staged, by its nature or for want of room.
    const std::int64_t unstaged = traffic.plain_loads + std::ssize(traffic.transfers) - std::ssize(staging.boxes);
    const double unstaged_fragments = real(unstaged * config_.atoms * staging.tap_width / kFragmentSide);
    time += unstaged_fragments * kPerUnstagedFragment;
    stolen_ += share * unstaged_fragments * config_.warpgroups_in_tile() * kStolenByUnstagedFragment;
    epilogue_ += share * time;
    issues_ += share * issues;
  }

  [[nodiscard]] double early_start() const {
    if (decodes_in_half(analysis_, config_, schedule_)) return kWholeEarlyStart;
    return blocks_at_once_ < config_.blocks_per_sm ? kEarlyStart : 0;
  }

  /// The wgmmas of a step, if the main loop decodes.
  [[nodiscard]] double decoded_wgmmas() const { return real(config_.columns / kAtomRows) * analysis_.step_k / kSliceK; }
  [[nodiscard]] double decoding_clocks() const {
    const double parts = real(config_.columns / kAtomRows);
    const double streams = (config_.warpgroups == 1 ? std::lerp(1.0, parts, kSecondPart) : parts) * blocks_at_once_;
    const double rate = std::lerp(kBestIssueRate, kIssueRateAlone, 1 / streams);
    return decoded_wgmmas() * 4 * (pair_cost_ + kSlotsAroundAPair) / rate *
           (config_.warpgroups > 1 ? kTeamSlowness : 1);
  }
  /// The lines in a step of one row of A, or one column of B.
  [[nodiscard]] double depth(const OperandPlan& operand) const {
    return analysis_.main_loop->swaps() ? real(analysis_.step_bytes(operand)) / kSwizzleBytes : 1;
  }

  [[nodiscard]] double tensor_clocks() const {
    if (analysis_.decodes()) return decoded_wgmmas() * config_.loaded_rows / 2;
    if (analysis_.is_sparse()) return real(config_.loaded_rows) * config_.columns / kAtomRows;
    return 2.0 * config_.rows() * config_.columns / kAtomRows;
  }
  [[nodiscard]] double multiplying() const {
    if (analysis_.decodes())
      return kPerTensorClock * std::max(tensor_clocks(), decoding_clocks() + kTensorShareOfDecoding * tensor_clocks());
    return kPerTensorClock * tensor_clocks() * analysis_.main_loop->slowness * scaling_slowness_;
  }
  [[nodiscard]] double shared_lines() const {
    if (analysis_.decodes()) {
      const double read_by_a_wgmma = config_.loaded_rows / 4.0 + 2 * analysis_.decodings[0].bits_per_weight();
      return decoded_wgmmas() * read_by_a_wgmma + real(config_.stage_bytes) / kSwizzleBytes;
    }
    if (analysis_.is_sparse()) {
      // Each team reads all of B, and its own rows once for each 64 columns.
      const double readers = real(config_.rows()) / config_.team_rows();
      return tensor_clocks() + (readers + 1) * config_.columns * depth(layout_.b) + config_.loaded_rows;
    }
    return real(config_.rows()) / kAtomRows * (kAtomRows + config_.columns) +
           config_.loaded_rows * (gathers_a(analysis_) ? kGatheredLineOfA : 1) +
           config_.columns * (gathers_b(analysis_) ? kGatheredLineOfB : 1);
  }
  [[nodiscard]] double a_lines() const { return real_rows_ * depth(layout_.a) / config_.cluster_columns; }
  [[nodiscard]] double b_lines() const { return config_.columns * depth(layout_.b) / config_.cluster_rows; }

  [[nodiscard]] double delivering() const {
    // Blocks get a TPC each while there are enough, but those of a cluster share one.
    const double blocks_in_tpc = config_.cluster() > 1 || 2 * real(schedule_.items) > sms_ ? 2 : 1;
    const double lines = real_rows_ * depth(layout_.a) + config_.columns * depth(layout_.b);
    return blocks_in_tpc *
           (kPerDeliveredLine * lines + kPerZeroedLine * zeroed_lines() + kPerZeroedColumn * zeroed_columns());
  }

  /// In a mean step of the busiest SM.
  [[nodiscard]] double zeroed_lines() const {
    if (analysis_.trims_a(layout_) || gathers_a(analysis_)) return 0;
    // A group's last box runs on into the next group's rows, for as long as there are any.
    if (layout_.rows.is_ragged) return std::max(0.0, config_.loaded_rows - real(layout_.rows.inner_count) / 2);
    return padding(layout_.rows.inner_count, config_.loaded_rows, config_.cluster_rows);
  }
  [[nodiscard]] double zeroed_columns() const {
    const bool is_plain = layout_.columns.size() == 1 && layout_.lowered->segments[0].taps.size() == 1;
    return is_plain ? padding(layout_.columns[0].length(), config_.columns, config_.cluster_columns) : 0;
  }
  /// By how much tiles of `side`, in clusters of `together`, stick out past `length` in such a step.
  [[nodiscard]] double padding(std::int64_t length, std::int64_t side, int together) const {
    const std::int64_t waves = ceil_div(schedule_.items, schedule_.workers);
    return real(std::min(round_up(length, side * together) - length, side)) /
           real(std::min(waves, ceil_div(length, side)));
  }

  /// Loads run beside the multiplications.
  [[nodiscard]] double overlapped_step() const {
    const auto weight = [&](const OperandPlan& operand, bool is_common, std::int64_t neighbours) {
      if (is_misaligned(operand)) return kMisalignedLine;
      return is_common ? std::max(kMergedLine, 1 / real(neighbours)) : 1.0;
    };
    const double l2_lines = a_lines() * weight(layout_.a, schedule_.neighbours_share_a, schedule_.neighbours) +
                            b_lines() * weight(layout_.b, !schedule_.neighbours_share_a, schedule_.neighbours);
    const double active = std::min(1.0, real(schedule_.items * config_.cluster()) / sms_);
    const double busiest =
        std::max({multiplying(), kPerSharedLine * shared_lines(), kPerL2Line * l2_lines * active, delivering()});
    // A group's tiles of rows run side by side, and so wait for its B together.
    const double streamed_b = b_lines() * (layout_.rows.is_ragged ? weight(layout_.b, true, schedule_.neighbours) : 1);
    const double streaming =
        std::lerp(kPerStreamedLineOfB * streamed_b, kPerStreamedLineOfA * a_lines(), schedule_.share_of_a) * active;
    return blocks_at_once_ * std::pow(std::pow(busiest, kSharpness) + std::pow(streaming, kSharpness), 1 / kSharpness);
  }

  /// The same warps load and multiply. A warp's patch is as kernels/portable.cuh cuts it.
  [[nodiscard]] double serial_step() const {
    const int patch_lines = std::min(16 * config_.atoms + config_.columns, 32 * config_.atoms + config_.columns / 2);
    const double time =
        multiplying() + 0.36 * config_.warps() * patch_lines + 0.58 * (config_.rows() + config_.columns);
    // A scheduler with one warp has nothing to issue while that one waits.
    return time * (blocks_at_once_ * config_.warpgroups == 1 ? 1.25 : blocks_at_once_);
  }

  [[nodiscard]] double step() const {
    return std::max({analysis_.skeleton().is_warp_specialised ? overlapped_step() : serial_step(),
                     kLoadLatency / (config_.stages - 1), kShortestStep});
  }

  /// Of a ring's stages one is being multiplied, and one is not yet released.
  [[nodiscard]] double stalls() const {
    if (analysis_.steps * schedule_.items <= schedule_.workers * 2 * config_.stages) return 0;
    if (analysis_.decodes() && config_.blocks_per_sm > 1) return config_.stages == 2 ? kTwoStagesLoss : 0;
    const double lead = std::max(kShortLead, (config_.stages - 2) * step());
    const bool is_alone =
        analysis_.skeleton().is_warp_specialised && !config_.is_ping_pong && !analysis_.main_loop->swaps();
    return (is_alone ? kShortLeadLossAlone : kShortLeadLoss) * std::pow(kShortLead / lead, 2);
  }

  [[nodiscard]] double critical_path() const {
    const double main_loop = real(analysis_.steps) * step();
    const double waves = real(ceil_div(schedule_.whole_items, schedule_.workers));
    const bool is_split = schedule_.items > schedule_.whole_items;
    const double last_split = is_split ? main_loop / config_.splits : 0;
    const double restart = layout_.rows.is_ragged ? kRaggedRestart : kRestart;
    if (!config_.is_ping_pong)
      return waves * (main_loop + epilogue_ + restart) - restart + last_split + (is_split ? epilogue_ + kRestart : 0);
    return waves * (std::max(main_loop + stolen_, (main_loop + epilogue_) / 2) + kUnhidden * epilogue_) + last_split +
           epilogue_;
  }

  /// The last wave's epilogues all run at once, with nothing to hide them, so large tiles then wait for memory.
  [[nodiscard]] double draining() const {
    const double tiles = real(layout_.rows.outer_count * schedule_.row_tiles * schedule_.column_tiles);
    return std::max(0.0, epilogue_bytes_ * std::min(1.0, sms_ / tiles) / kMemoryBytesPerNanosecond - epilogue_);
  }

  [[nodiscard]] double gathering() const {
    if (schedule_.items == schedule_.whole_items) return 0;
    // In ping-pong one warpgroup reads what two would.
    const double bytes = real_rows_ * config_.columns * 4 * (config_.is_ping_pong ? 1.5 : 1);
    // The swapped sums of a few rows are read for several splits at once.
    const double trips =
        analysis_.decodes() ? std::min(1.0, config_.loaded_rows * config_.columns / 4096.0 / config_.warpgroups) : 1;
    return kGatherStart + (config_.splits + 1) * (kPerSplit * trips + bytes * kPerGatheredByte);
  }

  [[nodiscard]] double energy(double bytes) const {
    const double clusters =
        real(schedule_.whole_items) + real(schedule_.items - schedule_.whole_items) / config_.splits;
    const double step = kEnergyPerTensorClock * tensor_clocks() * real_rows_ / config_.rows() +
                        kEnergyPerSharedLine * shared_lines() + kEnergyPerL2Line * (a_lines() + b_lines()) +
                        (analysis_.is_sparse() ? kEnergyPerSparseColumn * config_.columns : 0);
    return clusters * config_.cluster() / analysis_.gpu.sms *
               (real(analysis_.steps) * step + kEnergyPerIssue * issues_ + kEnergyPerBoxLine * box_lines_ + stolen_) +
           kEnergyPerMemoryByte * bytes;
  }

  const Analysis& analysis_;
  const GemmLayout& layout_;
  const Config& config_;
  Schedule schedule_;
  double sms_;
  /// What all the epilogues move, with the rereads of tables at their discount.
  double epilogue_bytes_;
  /// The rows of a tile that A has.
  double real_rows_;
  double blocks_at_once_;
  /// For a mean tile: the epilogue's time, each scheduler's issue slots in it, its boxes' lines, and the time that its
  /// plain accesses take from a main loop.
  double epilogue_ = 0;
  double issues_ = 0;
  double box_lines_ = 0;
  double stolen_ = 0;
  int pair_cost_ = 0;
  double scaling_slowness_ = 1;
};

}  // namespace

double gemm_nanoseconds(const Analysis& analysis, const Config& config) {
  double total = 0;
  for (const GemmLayout& layout : analysis.gemms) total += GemmCost(analysis, layout, config).nanoseconds();
  return total;
}

std::vector<Config> ranked_configs(const Analysis& analysis) {
  struct Ranked {
    Config config;
    double nanoseconds = 0;
    bool is_surplus = false;
  };
  std::vector<Ranked> ranking;
  for (const Config& config : offered_configs(analysis))
    ranking.push_back({config, gemm_nanoseconds(analysis, config)});
  std::ranges::stable_sort(ranking, {}, &Ranked::nanoseconds);

  constexpr int kVariantsOfATile = 3;
  std::map<std::tuple<int, int, bool>, int> variants;
  for (auto& [config, nanoseconds, is_surplus] : ranking) {
    is_surplus = ++variants[{config.rows(), config.columns, config.is_ping_pong}] > kVariantsOfATile;
  }
  std::ranges::stable_sort(ranking, {}, &Ranked::is_surplus);
  std::vector<Config> configs;
  configs.reserve(ranking.size());
  for (const Ranked& ranked : ranking) configs.push_back(ranked.config);
  return configs;
}

}  // namespace epifuse
