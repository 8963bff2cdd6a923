// Activations and their derivatives.
#include <array>

#include "ir/tracer/functions.h"

namespace epifuse::tracer {
namespace {

// An activation whose argument number `inplace` says whether PyTorch would overwrite its input.
template <Value (*activation)(const Call&), std::size_t inplace>
Value maybe_in_place(const Call& call) {
  Value result = activation(call);
  if (call.flag(inplace)) call.builder().overwrite(call.tensor(0));
  return result;
}

Traced bounded(Builder& b, const Term& x, const Term& low, const Term& high) {
  return b.apply(Op::Minimum, {b.apply(Op::Maximum, {x, low}), high});
}

Traced if_positive(Builder& b, const Term& x, const Term& otherwise) {
  return b.apply(Op::Where, {b.apply(Op::Less, {0, x}), x, otherwise});
}

Value relu(const Call& call) { return call.builder().apply(Op::Maximum, {call.term(0), 0}); }
Value relu6(const Call& call) { return bounded(call.builder(), call.term(0), 0, 6); }

Value hardtanh(const Call& call) {
  Builder& b = call.builder();
  const Traced x = call.tensor(0);
  // The bounds take the input's type, even an integer one.
  return bounded(b, x, b.fill(call.scalar(1), x.dtype, {}), b.fill(call.scalar(2), x.dtype, {}));
}

Value leaky_relu(const Call& call) {
  Builder& b = call.builder();
  const Traced x = b.convert(call.tensor(0), DType::Float32);
  return if_positive(b, x, b.apply(Op::Mul, {x, call.scalar(1)}));
}

Value elu(const Call& call) {
  Builder& b = call.builder();
  return if_positive(b, call.term(0), b.apply(Op::Mul, {b.apply(Op::Expm1, {call.term(0)}), call.scalar(1)}));
}

Value hardsigmoid(const Call& call) {
  Builder& b = call.builder();
  // In float32 six times this sixth is exactly 1, and a product is cheaper than a quotient.
  return b.apply(Op::Mul, {bounded(b, b.apply(Op::Add, {call.term(0), 3.0}), 0, 6), 1.0 / 6});
}

Value hardswish(const Call& call) {
  return call.builder().apply(Op::Mul, {call.term(0), std::get<Traced>(hardsigmoid(call))});
}

bool is_tanh_form(const Call& call, std::size_t slot) { return call.choice(slot, {"none", "tanh"}) == 1; }

Value gelu(const Call& call) { return apply_to_arguments(is_tanh_form(call, 1) ? Op::GeluTanh : Op::Gelu, call); }

Value softplus(const Call& call) {
  Builder& b = call.builder();
  const Term beta = call.scalar(1);
  const Term threshold = call.scalar(2);
  const Traced scaled = b.apply(Op::Mul, {b.convert(call.tensor(0), DType::Float32), beta});
  Traced smooth = b.apply(Op::Div, {b.apply(Op::Softplus, {scaled}), beta});
  // The op has the default threshold, beyond which float32 cannot tell the curve from the line.
  if (threshold.constant() == 20.0) return smooth;
  return b.apply(Op::Where, {b.apply(Op::Less, {threshold, scaled}), call.term(0), smooth});
}

Value logsigmoid(const Call& call) {
  Builder& b = call.builder();
  return b.apply(Op::Neg, {b.apply(Op::Softplus, {b.apply(Op::Neg, {b.convert(call.tensor(0), DType::Float32)})})});
}

Value threshold(const Call& call) {
  Builder& b = call.builder();
  return b.apply(Op::Where, {b.apply(Op::LessEqual, {call.term(0), call.scalar(1)}), call.scalar(2), call.term(0)});
}

Value times_gradient(const Call& call, const Traced& slope) {
  return call.builder().apply(Op::Mul, {call.term(0), slope});
}

Value gelu_backward(const Call& call) {
  return times_gradient(
      call, call.builder().apply(is_tanh_form(call, 2) ? Op::GeluTanhSlope : Op::GeluSlope, {call.term(1)}));
}

Value silu_backward(const Call& call) {
  return times_gradient(call, call.builder().apply(Op::SiluSlope, {call.term(1)}));
}

Value sigmoid_backward(const Call& call) {
  Builder& b = call.builder();
  return times_gradient(call, b.apply(Op::Mul, {b.apply(Op::Sub, {1, call.term(1)}), call.term(1)}));
}

Value tanh_backward(const Call& call) {
  Builder& b = call.builder();
  return times_gradient(call, b.apply(Op::Sub, {1, b.apply(Op::Mul, {call.term(1), call.term(1)})}));
}

Value threshold_backward(const Call& call) {
  Builder& b = call.builder();
  return b.apply(Op::Where, {b.apply(Op::LessEqual, {call.term(1), call.scalar(2)}), 0, call.term(0)});
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"relu", "input, inplace=False", maybe_in_place<relu, 1>},
    {"relu6", "input, inplace=False", maybe_in_place<relu6, 1>},
    {"leaky_relu", "input, negative_slope=0.01, inplace=False", maybe_in_place<leaky_relu, 2>},
    {"elu", "input, alpha=1.0, inplace=False", maybe_in_place<elu, 2>},
    {"gelu", "input, approximate='none'", gelu},
    {"silu", "input, inplace=False", maybe_in_place<primitive<Op::Silu>, 1>},
    {"sigmoid expit", "input", primitive<Op::Sigmoid>},
    {"logsigmoid", "input", logsigmoid},
    {"tanh", "input", primitive<Op::Tanh>},
    {"softplus", "input, beta=1.0, threshold=20.0", softplus},
    {"mish", "input, inplace=False", maybe_in_place<primitive<Op::Mish>, 1>},
    {"hardswish", "input, inplace=False", maybe_in_place<hardswish, 1>},
    {"hardsigmoid", "input, inplace=False", maybe_in_place<hardsigmoid, 1>},
    {"hardtanh", "input, min_val=-1.0, max_val=1.0, inplace=False", maybe_in_place<hardtanh, 3>},
    {"threshold", "input, threshold, value, inplace=False", maybe_in_place<threshold, 3>},
    {"gelu_backward", "grad_output, input|self, approximate='none'", gelu_backward},
    {"silu_backward", "grad_output, input|self", silu_backward},
    {"sigmoid_backward", "grad_output, output", sigmoid_backward},
    {"tanh_backward", "grad_output, output", tanh_backward},
    {"threshold_backward", "grad_output, input|self, threshold", threshold_backward},
});

}  // namespace

std::span<const FunctionRow> activation_functions() { return kRows; }

}  // namespace epifuse::tracer
