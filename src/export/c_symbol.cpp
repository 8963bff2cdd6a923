#include "export/c_symbol.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "epifuse/error.h"
#include "runtime/shared_library.h"

namespace epifuse::aot {
namespace {

/// The names that are taken and that no library exports. Each has a space on either side.
constexpr std::string_view kTakenNames =
    // Keywords
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield"
    " compl concept const const_cast consteval constexpr constinit continue decltype default delete do double"
    " dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace "
    "new"
    " noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires "
    "restrict"
    " return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true "
    "try"
    " typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq"
    // Macros, types and built-in functions
    " main linux unix std NULL EOF FILE I NAN INFINITY alloca atexit errno imaginary noreturn offsetof fpclassify"
    " isfinite isnormal signbit isgreater isgreaterequal isless islessequal islessgreater isunordered va_list va_start"
    " va_arg va_copy va_end assert complex ";

/// NAME.h would hide these from every file that is compiled with its folder.
constexpr std::string_view kHeaderNames =
    " ctype cuda cuda_runtime endian features fenv inttypes limits locale math stdarg stdatomic stdbool stddef stdint"
    " stdio stdlib string strings tgmath threads unistd wchar ";

/// What nvcc, CUTLASS and epifuse's own source declare.
constexpr std::string_view kCudaNames =
    " min max half half2 dim3 float2 float3 float4 int2 int3 int4 norm normf normcdf normcdfinv rnorm rsqrt rsqrtf "
    "rcbrt"
    " rhypot sinpi cospi erfinv erfcinv erfcx cuda cute cutlass epifuse epifuse_tensor ";

/// Whether the C library exports it. A program that defined it would replace that function for all its callers.
bool is_in_libc(const std::string& name) {
  void (*function)() = nullptr;
  return SharedLibrary("libm.so.6").find(name.c_str(), function);  // which looks in its dependency libc too
}

/// As cuInit and cudaMalloc are NVIDIA's.
bool is_nvidias(std::string_view name) {
  return std::ranges::any_of(std::array<std::string_view, 4>{"cu", "cuda", "cublas", "nvrtc"}, [&](auto prefix) {
    return name.starts_with(prefix) && name.size() > prefix.size() && name[prefix.size()] >= 'A' &&
           name[prefix.size()] <= 'Z';
  });
}

/// As size_t and INT32_MAX are <stdint.h>'s.
bool is_type_or_limit(const std::string& name) {
  return name.ends_with("_t") || (name == in_capitals(name) && (name.ends_with("_MAX") || name.ends_with("_MIN")));
}

}  // namespace

bool is_plain_name(std::string_view name) {
  constexpr std::string_view kAllowed = "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  return !name.empty() && name.find_first_not_of(kAllowed) == std::string_view::npos && name[0] > '9';
}

std::string in_capitals(std::string text) {
  for (char& letter : text) letter = letter >= 'a' && letter <= 'z' ? static_cast<char>(letter - 'a' + 'A') : letter;
  return text;
}

void check_symbol(const std::string& name, SourceKind kind) {
  if (!is_plain_name(name) || name[0] == '_') {
    throw OperandError("the name must be a C identifier: an ASCII letter, and then letters, digits and underscores");
  }
  const auto is_among = [&](std::string_view names) { return names.find(" " + name + " ") != std::string_view::npos; };
  if (is_among(kTakenNames) || is_among(kind == SourceKind::Export ? kHeaderNames : kCudaNames) || is_in_libc(name) ||
      is_in_libc(name + "_error") || is_nvidias(name) || is_type_or_limit(name) ||
      (in_capitals(name) + "_").starts_with("EFX_")) {
    throw OperandError(
        fmt::format("the name '{0}' is taken by C, by CUDA or by the export: choose another, such as {0}_gemm", name));
  }
}

}  // namespace epifuse::aot
