// The groups of a grouped product, and the small kernel that lists the tiles for groups of rows.
#ifndef EPIFUSE_GROUPS_CUH
#define EPIFUSE_GROUPS_CUH

#include "tiles.cuh"

namespace epifuse::device {

struct Range {
  u32 start;
  u32 end;
};

/// Group `p.groups` is what lies past the last, and later ones are empty. Offsets that decrease or overrun stop the
/// kernel, as PyTorch's assertion does.
template <class Params>
EPIFUSE_DEVICE Range range_of_group(const Params& p, u32 group) {
  const u32 start = group == 0 ? 0 : group <= p.groups ? p.ends[(group - 1) * p.ends_stride] : p.ragged_size;
  const u32 end = group < p.groups ? p.ends[group * p.ends_stride] : p.ragged_size;
  const bool is_bad = start > end || end > p.ragged_size;
  trap_if(is_bad);
  // The compiler may start an access before the trap.
  return is_bad ? Range{} : Range{start, end};
}

/// A band is one row of tiles. It describes the supertile that it is in, which lies in one group.
struct alignas(16) Band {
  u32 group;
  /// The supertile's first band and first row.
  u32 first;
  u32 start;
  /// The group's end.
  u32 end;
};

/// Cuts each group into bands of `p.height` rows, and adds empty ones up to `p.fewest_bands`. Every warp goes through
/// all the groups, a lane to each, and writes its share of their bands.
template <class Params>
EPIFUSE_DEVICE void list_tiles(const Params& p) {
  const u32 lane = threadIdx.x % 32;
  u32 bands = 0;
#pragma unroll 1
  for (u32 group = lane; group - lane <= p.groups; group += 32) {
    const auto [start, end] = range_of_group(p, group);
    const u32 own = (end - start + p.height - 1) / p.height;
    u32 so_far = own;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u32 before = shuffle(so_far, (lane - distance) % 32);
      if (lane >= distance) so_far += before;
    }
    const u32 first = bands + so_far - own;
    // Only bad offsets reach `p.most_bands`, and this warp may not have met them yet.
    for (u32 band = threadIdx.x / 32; band < own && first + band < p.most_bands; band += blockDim.x / 32) {
      const u32 top = band - band % p.supertile_width;
      p.bands[first + band] = {group, first + top, start + top * p.height, end};
    }
    bands += shuffle(so_far, 31);
  }
  for (u32 band = bands + threadIdx.x; band < p.fewest_bands; band += blockDim.x) {
    p.bands[band] = {p.groups, band, p.ragged_size, p.ragged_size};
  }
  if (threadIdx.x == 0) *p.item_count = (bands > p.fewest_bands ? bands : p.fewest_bands) * p.column_tiles;
}

}  // namespace epifuse::device

#endif
