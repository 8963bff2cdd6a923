// The tensor cores. Every product is 16 rows a warp, over 32 bytes of A; sums are rounded as float32 is.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "machine.h"
#include "memory.h"

namespace twin {
namespace {

constexpr int kRows = 16;
constexpr int kDepthBytes = 32;
constexpr int kMostColumns = 256;

int bytes_of(Element type) { return type == Element::Tf32 ? 4 : type == Element::F16 || type == Element::Bf16 ? 2 : 1; }

float from_half(u32 bits) {
  const u32 magnitude = (bits & 0x7FFF) << 13;
  const float value = (bits & 0x7C00) == 0x7C00 ? std::bit_cast<float>(magnitude | 0x7F800000)
                                                : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -value : value;
}

/// The element in the low bits of `bits`.
float decode(Element type, u32 bits) {
  switch (type) {
    case Element::F16:
      return from_half(bits);
    case Element::Bf16:
      return std::bit_cast<float>(bits << 16);
    case Element::E5m2:
      return from_half(bits << 8);
    case Element::E4m3:
      if ((bits & 0x7F) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
      return from_half((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256;
    case Element::I8:
      return static_cast<std::int8_t>(bits);
    case Element::Tf32:
      break;
  }
  return std::bit_cast<float>(bits & ~0x1FFFU);
}

/// An operand's values, by K and then by row of A or column of B.
using Values = std::array<std::array<float, kMostColumns>, 2 * kDepthBytes>;
/// The k of B that each of a sparse A's values meets, by value and then by row.
using Places = std::array<std::array<std::uint8_t, kRows>, kDepthBytes>;
using Registers = std::array<std::array<u32, 4>, kLanes>;

/// Adds A x B to each lane's `sums`, in the layout that wgmma and mma.sync share. 32 products of int8 fit a float.
void multiply(const Values& a, const Values& b, Element type, int columns, bool accumulate,
              const std::array<void*, kLanes>& sums, const std::optional<Places>& places = std::nullopt) {
  using Octet = float __attribute__((vector_size(32)));
  const int depth = kDepthBytes / bytes_of(type);
  for (int row = 0; row < kRows; ++row) {
    for (int first = 0; first < columns; first += 8) {
      Octet products{};
      for (int k = 0; k < depth; ++k) {
        Octet factors;
        std::memcpy(&factors, &b[places ? (*places)[k][row] : k][first], sizeof factors);
        products += a[k][row] * factors;
      }
      for (int column = 0; column < 8; ++column) {
        void* lane_sums = sums[row % 8 * 4 + column / 2];
        const int index = first / 2 + row / 8 * 2 + column % 2;
        if (type == Element::I8) {
          u32& sum = static_cast<u32*>(lane_sums)[index];
          sum = (accumulate ? sum : 0) + static_cast<u32>(static_cast<int>(products[column]));
        } else {
          float& sum = static_cast<float*>(lane_sums)[index];
          sum = (accumulate ? sum : 0) + products[column];
        }
      }
    }
  }
}

/// The part of a matrix in shared memory that one warp's wgmma reads. "Lines" are A's rows or B's columns.
class SharedOperand {
 public:
  SharedOperand(u64 descriptor, Element type, bool k_major, int first_line, int lines, int depth_bytes)
      : type_(type), k_major_(k_major), first_line_(first_line), lines_(lines), depth_bytes_(depth_bytes) {
    const auto field = [&](int shift) { return static_cast<u32>(descriptor >> shift & 0x3FFF) << 4; };
    start_ = field(0);
    leading_ = field(16);
    stride_ = field(32);
    span_ = std::array{16U, 128U, 64U, 32U}[descriptor >> 62];
    if ((descriptor & 0x3FFFC000C000C000) != 0) fail("descriptor %#llx has reserved bits or a base offset", descriptor);
    const u32 row_bytes = k_major ? depth_bytes : std::min<u32>(span_, (first_line + lines) * 2);
    if (span_ != 16 && (start_ % (8 * span_) + row_bytes > span_ || stride_ % (8 * span_) != 0)) {
      fail("descriptor %#llx is not aligned to its swizzle of %u bytes", descriptor, span_);
    }
  }

  /// Calls `visit(address, line, k)` for every 16 bytes, with the place of their first element.
  template <class Visit>
  void for_each_unit(Visit visit) const {
    const int bytes = bytes_of(type_);
    for (int line = 0; line < lines_; line += k_major_ ? 1 : 16 / bytes) {
      for (int k = 0; k < depth_bytes_ / bytes; k += k_major_ ? 16 / bytes : 1) {
        const u32 at = first_line_ + line;
        visit(swizzled(start_ + (k_major_ ? k_major_offset(at, k * bytes) : mn_major_offset(at * bytes, k)), span_),
              line, k);
      }
    }
  }

  void hold(Block& block) const {
    for_each_unit([&](u32 address, int /*line*/, int /*k*/) { begin_async_read(block, address, 16, "wgmma"); });
  }

  void release(Block& block) const {
    for_each_unit([&](u32 address, int /*line*/, int /*k*/) { end_async_read(block, address, 16); });
  }

  void check_range(const Block& block) const {
    for_each_unit([&](u32 address, int /*line*/, int /*k*/) { check_shared_range(block, address, 16, 16, "wgmma"); });
  }

  void read(const Block& block, Values& values) const {
    const int bytes = bytes_of(type_);
    for_each_unit([&](u32 address, int line, int k) {
      std::array<u32, 4> words{};
      std::memcpy(words.data(), &block.shared[address], 16);
      for (int i = 0; i < 16 / bytes; ++i) {
        (k_major_ ? values[k + i][line] : values[k][line + i]) =
            decode(type_, words[i * bytes / 4] >> i * bytes % 4 * 8);
      }
    });
  }

 private:
  [[nodiscard]] u32 k_major_offset(u32 line, u32 byte) const {
    return line / 8 * stride_ + line % 8 * span_ + (span_ == 16 ? byte / 16 * leading_ : byte);
  }

  [[nodiscard]] u32 mn_major_offset(u32 byte, u32 k) const {
    if (span_ == 16) return byte / 16 * stride_ + k / 8 * leading_ + k % 8 * 16;
    return byte / span_ * leading_ + byte % span_ + k / 8 * stride_ + k % 8 * span_;
  }

  Element type_;
  bool k_major_;
  int first_line_;
  int lines_;
  int depth_bytes_;
  u32 start_;
  u32 leading_;
  u32 stride_;
  u32 span_;
};

/// Scratch space, kept off the fibres' stacks.
Values a_values, b_values;

/// A register holds 4 bytes of K. Lane l has line l / 4, and in each half of K the bytes from 4 * (l % 4) on.
void read_register(u32 bits, Element type, int lane, int half, int first_line, Values& values) {
  const int bytes = bytes_of(type);
  for (int byte = 0; byte < 4; byte += bytes) {
    values[(16 * half + lane % 4 * 4 + byte) / bytes][first_line + lane / 4] = decode(type, bits >> 8 * byte);
  }
}

void read_a_registers(const u32* registers, Element type, int lane) {
  for (int i = 0; i < 4; ++i) read_register(registers[i], type, lane, i / 2, i % 2 * 8, a_values);
}

/// Each two bits of metadata place one value in its four. ptx.cuh says which lane has them.
Places read_places(Warp& warp, const Wgmma& product) {
  const bool is_wide = bytes_of(product.a_type) == 2;
  Places places{};
  for (int row = 0; row < kRows; ++row) {
    for (int value = 0; value < kDepthBytes / bytes_of(product.a_type); ++value) {
      const int in_quad = is_wide ? 2 * product.selector + value / 8 : row / 8 + value / 16 * 2;
      const int bit = is_wide ? row / 8 * 16 + value % 8 * 2 : value % 16 * 2;
      places[value][row] = value / 2 * 4 + (warp.operands<Wgmma>(row % 8 * 4 + in_quad).metadata >> bit & 3);
    }
  }
  return places;
}

void issue_wgmma(Warp& warp) {
  require_whole(warp);
  Block& block = *self->block;
  if (self->index / 128 * 128 + 128 > std::ssize(block.threads)) fail("wgmma in a partial warpgroup");
  if (!warp.wgmma_fenced) fail("wgmma with no wgmma_fence since the accumulators were last free to use");
  const Wgmma product = warp.operands<Wgmma>(0);
  std::array<void*, kLanes> sums{};
  Registers registers{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& mine = warp.operands<Wgmma>(lane);
    if (mine.a_registers != nullptr) std::copy_n(mine.a_registers, 4, registers[lane].begin());
    if (mine.a != product.a || mine.b != product.b || mine.accumulate != product.accumulate)
      fail("lanes disagree on wgmma");
    sums[lane] = mine.sums;
  }
  const auto places = product.selector >= 0 ? std::optional(read_places(warp, product)) : std::nullopt;
  const SharedOperand a(product.a, product.a_type, product.a_is_k_major, self->index / kLanes % 4 * kRows,
                        product.a_registers != nullptr ? 0 : kRows, kDepthBytes);
  const SharedOperand b(product.b, product.b_type, product.b_is_k_major, 0, product.columns,
                        places ? 2 * kDepthBytes : kDepthBytes);
  // Rows of A past the last that matters may be any bytes at all, so only B is held. A race on A shows as a NaN.
  a.check_range(block);
  b.hold(block);
  warp.products.open.emplace_back([a, b, product, sums, registers, places, &block] {
    a.read(block, a_values);
    for (int lane = 0; product.a_registers != nullptr && lane < kLanes; ++lane) {
      read_a_registers(registers[lane].data(), product.a_type, lane);
    }
    b.read(block, b_values);
    b.release(block);
    multiply(a_values, b_values, product.a_type, product.columns, product.accumulate, sums, places);
  });
}

struct Fragments {
  void* sums;
  const u32* a;
  std::array<u32, 2> b;
  Element type;
};

void execute_mma(Warp& warp) {
  require_whole(warp);
  const Element type = warp.operands<Fragments>(0).type;
  std::array<void*, kLanes> sums{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& mine = warp.operands<Fragments>(lane);
    sums[lane] = mine.sums;
    read_a_registers(mine.a, type, lane);
    for (int half = 0; half < 2; ++half) read_register(mine.b[half], type, lane, half, 0, b_values);
  }
  multiply(a_values, b_values, type, 8, true, sums);
}

}  // namespace

void wgmma_fence() {
  gather("wgmma_fence", nullptr, [](Warp& warp) { warp.wgmma_fenced = true; });
}

void wgmma(const Wgmma& product) {
  Wgmma operands = product;
  gather("wgmma", &operands, issue_wgmma);
}

void wgmma_commit() {
  gather("wgmma_commit", nullptr, [](Warp& warp) { warp.products.commit(); });
}

void wgmma_wait(int pending) {
  gather("wgmma_wait", &pending, [](Warp& warp) {
    require_whole(warp);
    warp.products.wait(warp.operands<int>(0));
    if (warp.products.idle()) warp.wgmma_fenced = false;
  });
}

void mma(void* sums, const u32* a, u32 b0, u32 b1, Element type) {
  Fragments operands{sums, a, {b0, b1}, type};
  gather("mma.sync", &operands, execute_mma);
}

}  // namespace twin
