// cuBLASLt's bare matmul, the yardstick of `epifuse bench`. The library is opened at run time.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "epifuse/program.h"
#include "ir/problem.h"
#include "runtime/device.h"

namespace epifuse::cli {

/// Made and used within a DeviceScope.
class BareMatmul {
 public:
  /// Takes the kernel that cuBLASLt's heuristic ranks first, as PyTorch does. Throws a DeviceError if the library is
  /// missing or has no kernel for these layouts, and an OperandError if the product is not plain.
  BareMatmul(const Product& product, const Options& options);

  [[nodiscard]] std::size_t output_bytes() const { return output_bytes_; }

  /// `inputs` have the layouts of those that the product was made for.
  void queue(std::span<const Input> inputs, cu::Stream stream) const;

 private:
  /// A cublasLtMatmulHeuristicResult_t, which begins with the algorithm.
  using Choice = std::array<std::uint64_t, 12>;

  /// Keeps a handle alive for as long as this object.
  void* own(void* handle, int (*destroy)(void*));
  void* make_layout(DType dtype, std::array<std::int64_t, 2> rows_and_columns, std::int64_t leading, int batch,
                    std::int64_t batch_stride);
  void* make_operation(const Options& options, DType operands, bool transpose_first, bool transpose_second);
  void choose_kernel();

  Stretch stretch_;
  std::vector<Owned> owned_;
  void* handle_ = nullptr;
  void* operation_ = nullptr;
  void* a_layout_ = nullptr;
  void* b_layout_ = nullptr;
  void* output_layout_ = nullptr;
  void* output_ = nullptr;
  void* workspace_ = nullptr;
  std::size_t output_bytes_ = 0;
  bool integers_ = false;
  Choice choice_{};
};

}  // namespace epifuse::cli
