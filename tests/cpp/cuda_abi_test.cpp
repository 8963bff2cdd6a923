// Holds our declarations of the driver and NVRTC against a toolkit's headers.
#include <gtest/gtest.h>

#include <cstddef>
#include <type_traits>
#include <vector>

#include "runtime/driver.h"
#include "runtime/nvrtc.h"

#ifdef EPIFUSE_HAVE_TOOLKIT
#include <cuda.h>
#include <nvrtc.h>

namespace epifuse {
namespace {

/// What the calling convention sees of a value, and the size of what a pointer leads to. 0 is unknown or opaque.
struct Passed {
  std::size_t bytes;
  std::size_t pointee_bytes;
  bool operator==(const Passed&) const = default;
};

template <class T>
Passed passed() {
  using Pointee = std::remove_pointer_t<T>;
  static_assert(!std::is_floating_point_v<T>);
  if constexpr (std::is_pointer_v<T> &&
                requires { sizeof(std::conditional_t<std::is_void_v<Pointee>, struct Opaque, Pointee>); }) {
    return {sizeof(T), sizeof(Pointee)};
  } else {
    return {sizeof(T), 0};
  }
}

template <class Result, class... Parameters>
std::vector<Passed> convention(Result (*)(Parameters...)) {
  return {passed<Result>(), passed<Parameters>()...};
}

#define EXPECT_SAME_FUNCTION(member, symbol, parameters) \
  EXPECT_EQ(convention(static_cast<Result(*) parameters>(nullptr)), convention(decltype(&(symbol)){})) << #symbol;

TEST(CudaAbi, DriverFunctions) {
  using namespace cu;  // NOLINT(google-build-using-namespace)
  using cu::Device;
  EPIFUSE_DRIVER_FUNCTIONS(EXPECT_SAME_FUNCTION)
  EPIFUSE_GREEN_CONTEXT_FUNCTIONS(EXPECT_SAME_FUNCTION)
}

TEST(CudaAbi, NvrtcFunctions) {
  using nvrtc::Program;
  using nvrtc::Result;
  EPIFUSE_NVRTC_FUNCTIONS(EXPECT_SAME_FUNCTION)
}

TEST(CudaAbi, Constants) {
#define EXPECT_SAME_CONSTANT(name, theirs, value) EXPECT_EQ(cu::name, static_cast<int>(theirs)) << #theirs;
  EPIFUSE_DRIVER_CONSTANTS(EXPECT_SAME_CONSTANT)
}

TEST(CudaAbi, Structs) {
  EXPECT_GE(alignof(cu::TensorMap), alignof(CUtensorMap));
  EXPECT_EQ(offsetof(cu::DeviceResource, sm_count), offsetof(CUdevResource, sm.smCount));
  EXPECT_EQ(sizeof(cu::LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(cu::LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(offsetof(cu::LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(cu::LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(cu::LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(cu::LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(cu::LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
}

}  // namespace
}  // namespace epifuse
#else
TEST(CudaAbi, NeedsAToolkit) { GTEST_SKIP() << "no CUDA toolkit was found when the build was configured"; }
#endif
