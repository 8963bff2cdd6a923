// A linear layer with its bias, ReLU and row sums. The tensors are on the host, so it runs with no GPU.
#include <epifuse/program.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iostream>
#include <numeric>
#include <vector>

namespace {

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
  std::vector<float> x_values = {1, 2, 3, 4, 5, 6};
  std::vector<float> weight_values = {1, 0, 1, 0, -1, 0};  // A row for each output feature.
  std::vector<float> bias_values = {0.5, 7};
  const epifuse::Tensor x{.data = x_values.data(), .shape = {2, 3}, .strides = {3, 1}};
  const epifuse::Tensor weight{.data = weight_values.data(), .shape = {3, 2}, .strides = {1, 3}};
  const epifuse::Tensor bias{.data = bias_values.data(), .shape = {2}, .strides = {1}};
  HostAllocator allocator;
  void* stream = nullptr;

  const epifuse::Program linear(R"(
def linear(accum, bias, scale):
    y = relu(accum * scale + bias)
    return y, y.sum(-1)
)");

  const epifuse::Arguments arguments{.a = x, .b = weight, .inputs = {bias, epifuse::Number{2.0}}};
  const std::vector<epifuse::Tensor> outputs = linear.run(arguments, allocator, stream);

  const auto* sums = static_cast<const float*>(outputs[1].data);
  std::cout << "row sums: " << sums[0] << ", " << sums[1] << '\n';
  return sums[0] == 11.5F && sums[1] == 20.5F ? 0 : 1;
} catch (const epifuse::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
