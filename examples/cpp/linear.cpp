// A linear layer with its bias, ReLU and row sums. The tensors are on the host, so it runs with no GPU.
#include <epifuse/program.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iostream>
#include <numeric>
#include <vector>

namespace {

constexpr const char* kText = R"(
def linear(accum, bias, scale):
    y = relu(accum * scale + bias)
    return y, y.sum(-1)
)";

/// With tensors on a GPU, these would call cudaMallocAsync or a framework's allocator.
class HostAllocator final : public epifuse::Allocator {
 public:
  void* output(std::size_t /*index*/, const epifuse::OutputType& type) override {
    const auto count = std::accumulate(type.shape.begin(), type.shape.end(), std::int64_t{1}, std::multiplies());
    return workspace(count * sizeof(float));  // Every output of this program is float32.
  }

  void* workspace(std::size_t bytes) override { return blocks_.emplace_back(bytes).data(); }

 private:
  std::vector<std::vector<std::byte>> blocks_;
};

}  // namespace

int main() try {
  std::vector<float> x = {1, 2, 3, 4, 5, 6};        // [2, 3]
  std::vector<float> weight = {1, 0, 1, 0, -1, 0};  // [2, 3], a row for each output feature
  std::vector<float> bias = {0.5, 7};

  const epifuse::Program linear(kText);
  const epifuse::Arguments arguments{
      .a = {.data = x.data(), .shape = {2, 3}, .strides = {3, 1}},
      .b = {.data = weight.data(), .shape = {3, 2}, .strides = {1, 3}},
      .inputs = {epifuse::Tensor{.data = bias.data(), .shape = {2}, .strides = {1}}, epifuse::Number{2.0}},
  };
  HostAllocator allocator;
  const std::vector<epifuse::Tensor> outputs = linear.run(arguments, allocator);

  const auto* sums = static_cast<const float*>(outputs[1].data);
  std::cout << "row sums: " << sums[0] << ", " << sums[1] << '\n';
  return sums[0] == 11.5F && sums[1] == 20.5F ? 0 : 1;
} catch (const epifuse::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
