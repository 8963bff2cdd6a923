// The text around the visitors in a CUTLASS source, as format strings.
#pragma once

#include <string_view>

namespace epifuse::evt {

constexpr std::string_view kSource = R"cuda(// A GEMM with a fused epilogue, for CUTLASS on Hopper. Written by epifuse.
//
//   nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -gencode arch=compute_90a,code=sm_90a
//        -I CUTLASS/include -c FILE.cu
//
// The kernel follows epifuse's functions, from "namespace epifuse::device::{symbol}_kernel" on.
{preamble}
{support}
namespace epifuse::device::{symbol}_kernel {{
{arguments}{configuration}{staging}{functors}{types}{fusion}{gemm}
}}  // namespace epifuse::device::{symbol}_kernel

// Each returns 0, or a cutlass::Status that {symbol}_error puts into words. The GPU is the current one.
extern "C" {{
#pragma GCC visibility push(default)

int {symbol}_workspace_bytes(const {symbol}_arguments* args, size_t* bytes) {{
  if (args == nullptr || bytes == nullptr) return static_cast<int>(cutlass::Status::kInvalid);
  return static_cast<int>(epifuse::device::{symbol}_kernel::measure_workspace(*args, *bytes));
}}

// The workspace is aligned to 16 bytes, and needs no initial contents. `stream` is a cudaStream_t.
int {symbol}(const {symbol}_arguments* args, void* workspace, size_t workspace_bytes, void* stream) {{
  if (args == nullptr) return static_cast<int>(cutlass::Status::kInvalid);
  return static_cast<int>(
      epifuse::device::{symbol}_kernel::launch(*args, workspace, workspace_bytes, static_cast<cudaStream_t>(stream)));
}}

const char* {symbol}_error(int status) {{ return cutlassGetStatusString(static_cast<cutlass::Status>(status)); }}

#pragma GCC visibility pop
}}
)cuda";

constexpr std::string_view kVisitorsAlone = R"cuda(// Visitors for a CUTLASS kernel on Hopper. Written by epifuse.
//
// Declare two types above this: `TileShape`, and `Descriptor`, the kernel's
// cutlass::epilogue::collective::detail::EpilogueDescriptor. Then give the epilogue's builder
// `{symbol}_visitors::Fusion`, and its arguments `{symbol}_visitors::fusion_arguments(args, scratch)` as `thread`.
// Launch only if `{symbol}_visitors::Arguments(args).is_valid`.
// C is {c}.
// D is {d}.
{preamble}
{vocabulary}
namespace epifuse::device::{symbol}_kernel {{
{staging}{declarations}
{types}
}}  // namespace epifuse::device::{symbol}_kernel

// The visitors end here. Their functors and `fusion_arguments` are at the end, after the functions that those call.

{support}
namespace epifuse::device::{symbol}_kernel {{
{arguments}
{functors}{fusion}}}  // namespace epifuse::device::{symbol}_kernel

namespace {symbol}_visitors = epifuse::device::{symbol}_kernel;
)cuda";

/// Every field is 8 bytes wide, which is what lets the back end fill in the struct.
constexpr std::string_view kPreamble = R"cuda(#include <cmath>
#include <cstddef>
#include <cstdint>

#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/epilogue/thread/activation.h>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#ifndef EPIFUSE_TENSOR_DEFINED
#define EPIFUSE_TENSOR_DEFINED
// Strides count elements along M, N and the batch, and are 0 where a tensor is broadcast or reduced.
// A's are along M, K and the batch; B's are along N, K and the batch.
typedef struct {{
  void* data;
  int64_t strides[3];
}} epifuse_tensor;
#endif

// Each tensor's comment gives its type and its strides. A * is a stride that the caller chooses.
typedef struct {{
  int64_t m, n, k, batch;
{fields}  int64_t swizzle;  // the most tiles across a band of the raster: 1, 2, 4 or 8; 0 is 1
  int64_t max_sms;  // 0 is every SM
}} {symbol}_arguments;
)cuda";

constexpr std::string_view kArguments = R"cuda(
/// The caller's arguments, with the numbers that the program computes from them.
struct Completed : ::{symbol}_arguments {{
{fields}  /// False where Python's arithmetic would raise an error, or for sizes that this source does not serve.
  bool is_valid;

  Completed(const ::{symbol}_arguments& given) : ::{symbol}_arguments(given) {{ is_valid = compute(); }}
  bool compute();
}};

inline bool Completed::compute() {{
{computation}  return true;
}}

using Arguments = Completed;
)cuda";

constexpr std::string_view kConfiguration = R"cuda(
using ElementA = {a};
using ElementB = {b};
using ElementC = {c};
using ElementD = {d};
using ElementAccumulator = {sum};
using LayoutA = {layout_a};
using LayoutB = {layout_b};
using LayoutC = {layout_c};
using LayoutD = {layout_d};

using TileShape = cute::Shape<cute::_{tile_m}, cute::_{tile_n}, cute::_{tile_k}>;
using ClusterShape = cute::Shape<cute::_{cluster_m}, cute::_{cluster_n}, cute::_1>;
using Subtile = cute::Shape<cute::_{subtile_m}, cute::_{subtile_n}>;
using MainloopSchedule = cutlass::gemm::KernelTmaWarpSpecialized{teams}{fast};
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized{epilogue_teams};
using TileScheduler = cutlass::gemm::{scheduler};
using Descriptor = cutlass::epilogue::collective::detail::EpilogueDescriptor<
    TileShape, Subtile, ElementC, {staged_d}, EpilogueSchedule>;
)cuda";

constexpr std::string_view kStaging = R"cuda(
/// Shared memory for a tensor that a visitor moves by TMA.
template <class Element, class Stride>
struct Staging {
  using Loads = cutlass::epilogue::collective::detail::AuxLoadDescriptor<Descriptor, Stride, Element>;
  using Stores = cutlass::epilogue::collective::detail::AuxStoreDescriptor<Descriptor, Stride, Element>;
  using Layout = typename Loads::SmemLayoutAtom;
  using Load = typename Loads::CopyOpS2R;
  using Store = typename Stores::CopyOpR2S;
};

)cuda";

constexpr std::string_view kFusion = R"cuda({root}
/// `scratch` holds this many vectors, for reductions that have work left after the GEMM.
inline constexpr int kScratchVectors = {vectors};
__host__ __device__ inline int64_t vector_floats(const Arguments& args) {{
  return cute::round_up(cute::max(args.m, args.n) * args.batch, 64);
}}

inline Fusion::Arguments fusion_arguments(const Arguments& args, float* scratch) {{
  return {arguments};
}}

{finish})cuda";

constexpr std::string_view kRootWithoutD = R"cuda(
/// With no D, the collective sizes its shared memory by ElementAux.
struct Fusion : Root {
  using Root::Root;
  using ElementAux = float;
};
)cuda";

constexpr std::string_view kGemm = R"cuda(template <class Element>
inline constexpr int kPer16Bytes = 16 / sizeof(cute::conditional_t<cute::is_void_v<Element>, char, Element>);

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape, Subtile, ElementAccumulator, float,
    ElementC, LayoutC, kPer16Bytes<ElementC>, ElementD, LayoutD, kPer16Bytes<ElementD>, EpilogueSchedule,
    Fusion>::CollectiveOp;
// The main loop takes what shared memory is left, less room for the kernel's own barriers and padding.
using Stages = cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage) + 1024>;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, ElementA, LayoutA, kPer16Bytes<ElementA>, ElementB, LayoutB,
    kPer16Bytes<ElementB>, ElementAccumulator, TileShape, ClusterShape, Stages, MainloopSchedule>::CollectiveOp;
using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue, TileScheduler>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
using cutlass::Status;
static_assert(Kernel::SharedStorageSize <= 227 * 1024);

inline bool sizes_fit(const Arguments& args) {{
  const auto is_size = [](int64_t size) {{ return size > 0 && size <= INT32_MAX; }};
  return is_size(args.m) && is_size(args.n) && is_size(args.k) && is_size(args.batch) && args.swizzle >= 0 &&
         args.swizzle <= 8 && args.max_sms >= 0 && args.is_valid;
}}

inline bool layouts_fit(const Arguments& args) {{
  return {checks};
}}

inline cutlass::KernelHardwareInfo hardware(const Arguments& args) {{
  constexpr int kCluster = cute::size(ClusterShape{{}});
  cutlass::KernelHardwareInfo info;
  cudaGetDevice(&info.device_id);
  info.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count(info.device_id);
  if (args.max_sms > 0 && args.max_sms < info.sm_count) info.sm_count = static_cast<int>(args.max_sms);
  info.sm_count = cute::max(info.sm_count / kCluster, 1) * kCluster;
  return info;
}}

inline Gemm::Arguments gemm_arguments(const Arguments& args, float* scratch) {{
  Gemm::Arguments arguments{{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {{static_cast<int>(args.m), static_cast<int>(args.n), static_cast<int>(args.k), static_cast<int>(args.batch)}},
      {{pointer<ElementA>(args.a), strides<Kernel::StrideA>(args.a),
       pointer<ElementB>(args.b), strides<Kernel::StrideB>(args.b)}},
      {{fusion_arguments(args, scratch),
       {c},
       {d}}},
      hardware(args)}};
  arguments.scheduler.max_swizzle_size = cute::max(static_cast<int>(args.swizzle), 1);
  return arguments;
}}

inline size_t scratch_bytes(const Arguments& args) {{ return kScratchVectors * vector_floats(args) * sizeof(float); }}

inline Status measure_workspace(const Arguments& args, size_t& bytes) {{
  if (!sizes_fit(args)) return Status::kErrorInvalidProblem;
  bytes = scratch_bytes(args) + Gemm::get_workspace_size(gemm_arguments(args, nullptr));
  return Status::kSuccess;
}}

inline Status launch(const Arguments& args, void* workspace, size_t workspace_bytes, cudaStream_t stream) {{
  size_t needed = 0;
  if (const Status status = measure_workspace(args, needed); status != Status::kSuccess) return status;
  if (!layouts_fit(args) || reinterpret_cast<uintptr_t>(workspace) % 16 != 0) return Status::kErrorInvalidLayout;
  if (workspace_bytes < needed || (needed > 0 && workspace == nullptr)) return Status::kErrorWorkspaceNull;

  float* const scratch = static_cast<float*>(workspace);
  const Gemm::Arguments arguments = gemm_arguments(args, scratch);
  void* const rest = static_cast<char*>(workspace) + scratch_bytes(args);
  if (const Status status = Gemm::can_implement(arguments); status != Status::kSuccess) return status;
  if (const Status status = Gemm().run(arguments, rest, stream); status != Status::kSuccess) return status;
{finish}  return cudaGetLastError() == cudaSuccess ? Status::kSuccess : Status::kErrorInternal;
}}
)cuda";

}  // namespace epifuse::evt
