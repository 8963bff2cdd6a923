#include "cli/cublas.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <utility>

#include "cpu/array.h"
#include "ir/types.h"
#include "runtime/nvrtc.h"
#include "runtime/shared_library.h"

namespace epifuse::cli {
namespace {

// From cublasLt.h, cublas_api.h and library_types.h.
constexpr int kLayoutBatchCount = 5;
constexpr int kLayoutBatchStride = 6;
constexpr int kTransposeFirst = 3;
constexpr int kTransposeSecond = 4;
constexpr int kFastAccum = 25;
constexpr int kMostWorkspace = 1;
constexpr int kCompute32F = 68;
constexpr int kCompute32I = 72;
constexpr int kComputeTf32 = 77;
/// The cudaDataType of each DType, or -1.
constexpr std::array<int, 12> kDataTypes = {-1, 8, 3, 20, 10, 24, 28, 29, 2, 14, 0, 1};

/// NVIDIA's advice for Hopper.
constexpr std::uint64_t kWorkspaceBytes = 32 << 20;

int data_type(DType dtype) { return kDataTypes.at(static_cast<std::size_t>(dtype)); }

// clang-format off
/// X(member, symbol, parameters). Each returns a status, which is 0 for success.
#define EPIFUSE_CUBLAS_FUNCTIONS(X)                                                                                   \
  X(create, cublasLtCreate, (void** handle))                                                                          \
  X(destroy, cublasLtDestroy, (void* handle))                                                                         \
  X(layout_create, cublasLtMatrixLayoutCreate,                                                                        \
    (void** layout, int type, std::uint64_t rows, std::uint64_t columns, std::int64_t leading))                       \
  X(layout_set, cublasLtMatrixLayoutSetAttribute, (void* layout, int name, const void* value, std::size_t bytes))     \
  X(layout_destroy, cublasLtMatrixLayoutDestroy, (void* layout))                                                      \
  X(operation_create, cublasLtMatmulDescCreate, (void** operation, int compute_type, int scale_type))                 \
  X(operation_set, cublasLtMatmulDescSetAttribute, (void* operation, int name, const void* value, std::size_t bytes)) \
  X(operation_destroy, cublasLtMatmulDescDestroy, (void* operation))                                                  \
  X(wishes_create, cublasLtMatmulPreferenceCreate, (void** wishes))                                                   \
  X(wishes_set, cublasLtMatmulPreferenceSetAttribute, (void* wishes, int name, const void* value, std::size_t bytes)) \
  X(wishes_destroy, cublasLtMatmulPreferenceDestroy, (void* wishes))                                                  \
  X(heuristic, cublasLtMatmulAlgoGetHeuristic, (void* handle, void* operation, void* a, void* b, void* c, void* d,    \
                                                void* wishes, int wanted, void* choices, int* found))                 \
  X(matmul, cublasLtMatmul, (void* handle, void* operation, const void* alpha, const void* a, void* a_layout,         \
                             const void* b, void* b_layout, const void* beta, const void* c, void* c_layout, void* d, \
                             void* d_layout, const void* algorithm, void* workspace, std::size_t bytes, void* stream))
// clang-format on

struct Cublas {
#define EPIFUSE_DECLARE(member, symbol, parameters) int(*member) parameters = nullptr;  // NOLINT(*-parentheses)
  EPIFUSE_CUBLAS_FUNCTIONS(EPIFUSE_DECLARE)
#undef EPIFUSE_DECLARE
};

/// NVRTC's folders come first: they belong to a toolkit or to NVIDIA's wheels, and the first suit the driver.
SharedLibrary open_library() {
  std::vector<std::filesystem::path> folders;
  for (const nvrtc::Library& library : nvrtc::find_libraries()) {
    const std::filesystem::path beside = library.path.parent_path();
    folders.insert(folders.end(), {beside, beside / "../../cublas/lib"});
  }
  folders.emplace_back();
  for (const std::filesystem::path& folder : folders) {
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
      if (SharedLibrary library(folder / name); library.is_open()) return library;
    }
  }
  throw DeviceError("libcublasLt was not found: install the CUDA toolkit, or `pip install nvidia-cublas`");
}

const Cublas& cublas() {
  static const Cublas functions = [] {
    const SharedLibrary library = open_library();
    Cublas found;
#define EPIFUSE_FIND(member, symbol, parameters) \
  if (!library.find(#symbol, found.member)) throw DeviceError("libcublasLt lacks " #symbol);
    EPIFUSE_CUBLAS_FUNCTIONS(EPIFUSE_FIND)
#undef EPIFUSE_FIND
    return found;
  }();
  return functions;
}

void check(int status, std::string_view action) {
  if (status != 0) throw DeviceError(fmt::format("cuBLASLt could not {} (status {})", action, status));
}

template <class Value>
void set(int (*setter)(void*, int, const void*, std::size_t), void* object, int name, Value value) {
  check(setter(object, name, &value, sizeof value), "set an attribute");
}

/// An operand as cuBLAS sees it: column-major, with one batch dim.
struct Matrix {
  /// The contiguous dim, then the other.
  std::array<std::int64_t, 2> stored{};
  std::int64_t leading = 0;
  bool row_major = false;
  std::int64_t batch = 1;
  std::int64_t batch_stride = 0;
};

Matrix matrix_of(const Tensor& tensor) {
  const std::size_t row = tensor.shape.size() - 2;
  Matrix matrix{.row_major = tensor.strides.back() == 1 || tensor.shape.back() == 1};
  const std::size_t outer = matrix.row_major ? row : row + 1;
  matrix.stored = {tensor.shape[matrix.row_major ? row + 1 : row], tensor.shape[outer]};
  matrix.leading = std::max(tensor.strides[outer], matrix.stored[0]);
  for (std::size_t dim = row; dim-- > 0;) {
    if (tensor.shape[dim] == 1) continue;
    if (matrix.batch == 1) matrix.batch_stride = tensor.strides[dim];
    if (tensor.strides[dim] != matrix.batch * matrix.batch_stride) {
      throw DeviceError("cuBLASLt takes one batch stride, and these operands broadcast over some batch dims only");
    }
    matrix.batch *= tensor.shape[dim];
  }
  return matrix;
}

}  // namespace

// cuBLAS is column-major, so it computes the transposed product, with B as its first operand.
BareMatmul::BareMatmul(const Product& product, const Options& options)
    : stretch_(plain_stretch(product, "the bare matmul")), integers_(product.a_type() == DType::Int8) {
  Matrix a = matrix_of(stretch_.a);
  const Matrix b = matrix_of(stretch_.any_b());
  std::int64_t m = product.m();
  if (b.batch_stride == 0 && a.row_major && a.batch_stride == m * a.leading) {  // one tall product, as in PyTorch
    a.stored[1] = m *= std::exchange(a.batch, 1);
  }
  const auto batch = static_cast<int>(a.batch);
  const DType narrow_output = integers_ ? DType::Int32 : DType::BFloat16;
  const DType output = bytes_of(product.a_type()) == 1 ? narrow_output : product.a_type();

  check(cublas().create(&handle_), "start");
  own(handle_, cublas().destroy);
  operation_ = make_operation(options, product.a_type(), !b.row_major, !a.row_major);
  a_layout_ = make_layout(product.a_type(), a.stored, a.leading, batch, a.batch_stride);
  b_layout_ = make_layout(product.b_type(), b.stored, b.leading, batch, b.batch_stride);
  output_layout_ = make_layout(output, {product.n(), m}, product.n(), batch, m * product.n());
  choose_kernel();

  output_bytes_ = element_count(product.rows) * product.n() * bytes_of(output);
  output_ = owned_.emplace_back(allocate_on_device(output_bytes_)).get();
  workspace_ = owned_.emplace_back(allocate_on_device(kWorkspaceBytes)).get();
}

void BareMatmul::queue(std::span<const Input> inputs, cu::Stream stream) const {
  const auto start_of = [&](const Factor& factor) {
    return cpu::element_at(std::get<Tensor>(inputs[factor.buffer.index]), factor.offset);
  };
  const void* const a = start_of(stretch_.a);
  const void* const b = start_of(stretch_.any_b());
  static constexpr float kFloatOne = 1;
  static constexpr std::int32_t kIntegerOne = 1;
  static constexpr std::int32_t kZero = 0;
  const void* const one = integers_ ? static_cast<const void*>(&kIntegerOne) : &kFloatOne;
  check(cublas().matmul(handle_, operation_, one, b, b_layout_, a, a_layout_, &kZero, output_, output_layout_, output_,
                        output_layout_, choice_.data(), workspace_, kWorkspaceBytes, stream),
        "multiply");
}

void* BareMatmul::own(void* handle, int (*destroy)(void*)) { return owned_.emplace_back(handle, destroy).get(); }

void* BareMatmul::make_layout(DType dtype, std::array<std::int64_t, 2> rows_and_columns, std::int64_t leading,
                              int batch, std::int64_t batch_stride) {
  void* layout = nullptr;
  check(cublas().layout_create(&layout, data_type(dtype), rows_and_columns[0], rows_and_columns[1], leading),
        "describe a matrix");
  own(layout, cublas().layout_destroy);
  if (batch > 1) {
    set(cublas().layout_set, layout, kLayoutBatchCount, batch);
    set(cublas().layout_set, layout, kLayoutBatchStride, batch_stride);
  }
  return layout;
}

void* BareMatmul::make_operation(const Options& options, DType operands, bool transpose_first, bool transpose_second) {
  const int floating = operands == DType::Float32 && options.tf32 ? kComputeTf32 : kCompute32F;
  void* operation = nullptr;
  check(cublas().operation_create(&operation, integers_ ? kCompute32I : floating,
                                  data_type(integers_ ? DType::Int32 : DType::Float32)),
        "describe the product");
  own(operation, cublas().operation_destroy);
  set(cublas().operation_set, operation, kTransposeFirst, static_cast<int>(transpose_first));
  set(cublas().operation_set, operation, kTransposeSecond, static_cast<int>(transpose_second));
  if (options.fast_accum && !integers_ && bytes_of(operands) == 1) {
    set(cublas().operation_set, operation, kFastAccum, std::int8_t{1});
  }
  return operation;
}

void BareMatmul::choose_kernel() {
  void* wishes = nullptr;
  check(cublas().wishes_create(&wishes), "describe the workspace");
  own(wishes, cublas().wishes_destroy);
  set(cublas().wishes_set, wishes, kMostWorkspace, kWorkspaceBytes);
  int found = 0;
  const int status = cublas().heuristic(handle_, operation_, b_layout_, a_layout_, output_layout_, output_layout_,
                                        wishes, 1, choice_.data(), &found);
  if (status != 0 || found == 0) {
    throw DeviceError(fmt::format("cuBLASLt has no kernel for these types and layouts (status {})", status));
  }
}

}  // namespace epifuse::cli
