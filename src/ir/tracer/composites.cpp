// Common functions of PyTorch that are a few of the language's own: norms, losses, triangles and the like.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <numbers>
#include <optional>
#include <utility>

#include "ir/tracer/functions.h"
#include "ir/tracer/names.h"
#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse::tracer {
namespace {

// Another row of the table, with its defaults for the arguments left out.
Traced invoke(const Call& call, std::string_view name, std::vector<Value> arguments) {
  const Callable& callee = *find_function(name);
  for (const Formal& formal : std::span(callee.signature.formals()).subspan(arguments.size()))
    arguments.push_back(formal.default_value.value_or(None{}));
  return std::get<Traced>(callee.run(Call(call.builder(), callee.signature, std::move(arguments))));
}

Traced as_float(const Call& call, std::size_t slot) {
  return call.builder().convert(call.tensor(slot), DType::Float32);
}

// Norms

Traced norm_of(const Call& call, const Traced& x, const Scalar& order, const Value& dim, const Value& keepdim) {
  Builder& b = call.builder();
  const auto reduced = [&](std::string_view name, const Traced& terms) {
    return invoke(call, name, {terms, dim, keepdim});
  };
  const double p = as_double(b.scalars().pin(order));
  if (p == 2) return b.apply(Op::Sqrt, {reduced("sum", b.apply(Op::Mul, {x, x}))});
  if (p == 0) return reduced("sum", b.convert(b.apply(Op::NotEqual, {x, 0}), DType::Float32));
  const Traced size = b.apply(Op::Abs, {x});
  if (std::isinf(p)) return reduced(p > 0 ? "amax" : "amin", size);
  return b.apply(Op::Pow, {reduced("sum", b.apply(Op::Pow, {size, p})), 1 / p});
}

Value norm(const Call& call) {
  const bool is_named = call[1].as<std::string_view>() != nullptr && call.choice(1, {"fro"}) == 0;
  return norm_of(call, as_float(call, 0), is_named ? Scalar{2.0} : call.scalar(1), call[2], call[3]);
}

Value normalize(const Call& call) {
  Builder& b = call.builder();
  const Traced x = as_float(call, 0);
  const Traced length = norm_of(call, x, call.scalar(1), call[2], Scalar{true});
  return b.apply(Op::Div, {x, b.apply(Op::Maximum, {length, call.scalar(3)})});
}

Value cosine_similarity(const Call& call) {
  Builder& b = call.builder();
  const Traced products = b.apply(Op::Mul, {as_float(call, 0), as_float(call, 1)});
  const auto length = [&](std::size_t slot) {
    const Traced x = b.expand(as_float(call, slot), products.shape);
    return b.apply(Op::Maximum, {norm_of(call, x, {2.0}, call[2], Scalar{false}), call.scalar(3)});
  };
  return b.apply(Op::Div, {b.apply(Op::Div, {invoke(call, "sum", {products, call[2]}), length(0)}), length(1)});
}

// Losses

Value loss(const Call& call, const Traced& terms, std::size_t slot) {
  const std::size_t reduction = call.choice(slot, {"none", "mean", "sum"});
  return reduction == 0 ? terms : invoke(call, reduction == 1 ? "mean" : "sum", {terms});
}

Traced error_of(const Call& call) { return call.builder().apply(Op::Sub, {as_float(call, 0), call.term(1)}); }

Value mse_loss(const Call& call) { return loss(call, call.builder().apply(Op::Pow, {error_of(call), 2}), 2); }
Value l1_loss(const Call& call) { return loss(call, call.builder().apply(Op::Abs, {error_of(call)}), 2); }

// A parabola as far as `width`, and then its tangent, of slope 1.
Traced smoothed_distance(const Call& call, const Term& width) {
  Builder& b = call.builder();
  const Traced distance = b.apply(Op::Abs, {error_of(call)});
  const Traced near = b.apply(Op::Div, {b.apply(Op::Mul, {b.apply(Op::Mul, {distance, 0.5}), distance}), width});
  const Traced far = b.apply(Op::Sub, {distance, b.operate(Operator::Multiply, {width, 0.5})});
  return b.apply(Op::Where, {b.apply(Op::Less, {distance, width}), near, far});
}

Value smooth_l1_loss(const Call& call) { return loss(call, smoothed_distance(call, call.scalar(3)), 2); }

Value huber_loss(const Call& call) {
  return loss(call, call.builder().apply(Op::Mul, {smoothed_distance(call, call.scalar(3)), call.scalar(3)}), 2);
}

Value binary_cross_entropy_with_logits(const Call& call) {
  Builder& b = call.builder();
  const Traced x = as_float(call, 0);
  const Traced target = as_float(call, 1);
  const Traced positive = call.has(4) ? b.apply(Op::Mul, {target, call.term(4)}) : target;
  const Traced if_true = b.apply(Op::Mul, {positive, b.apply(Op::Softplus, {b.apply(Op::Neg, {x})})});
  const Traced if_false = b.apply(Op::Mul, {b.apply(Op::Sub, {1, target}), b.apply(Op::Softplus, {x})});
  const Traced terms = b.apply(Op::Add, {if_true, if_false});
  return loss(call, call.has(2) ? b.apply(Op::Mul, {terms, call.term(2)}) : terms, 3);
}

// Cross-entropy is made of sums over the logits, since log-probabilities would feed a reduction back into them.
class CrossEntropy {
 public:
  explicit CrossEntropy(const Call& call)
      : call_(call), b_(call.builder()), logits_(call.tensor(0)), dim_(logits_.rank() > 1 ? 1 : 0) {
    if (!is_floating(logits_.dtype) || logits_.shape.empty() || logits_.shape[dim_] == 0)
      call.refuse(0, "a floating tensor with a dim of classes");
    Shape along(logits_.shape.size(), 1);
    along[dim_] = logits_.shape[dim_];
    if (call.has(2)) {
      if (call.tensor(2).shape != Shape{along[dim_]})
        b_.mismatch("cross_entropy() needs one weight for each class", {logits_, call.tensor(2)});
      weights_ = b_.reshape(as_float(call, 2), along);
    }
    const double smoothing = as_double(b_.scalars().pin(call.scalar(7)));
    if (std::isnan(smoothing) || smoothing < 0 || smoothing > 1) call.refuse(7, "between 0 and 1");
    is_smoothed_ = smoothing > 0;
    greatest_ = b_.reduce(Reduction::Max, logits_, {dim_});
    log_total_ = b_.apply(Op::Log, {b_.reduce(Reduction::SumExp, logits_, {dim_})});
  }

  [[nodiscard]] Traced run() const {
    const Traced target = call_.tensor(1);
    Shape samples = logits_.shape;
    samples.erase(samples.begin() + dim_);
    const bool has_labels = !is_floating(target.dtype);
    if (target.shape != (has_labels ? samples : logits_.shape) &&
        !(has_labels && samples.empty() && target.shape == Shape{1})) {
      b_.mismatch(fmt::format("cross_entropy() needs labels of the shape {}, or probabilities of the shape {}",
                              describe(samples), describe(logits_.shape)),
                  {logits_, target});
    }
    const auto [losses, shares] = has_labels ? of_labels(target) : of_probabilities(target);
    const std::size_t how = reduction();
    if (how == 0) return b_.reshape(losses, samples);
    const Traced total = invoke(call_, "sum", {losses});
    return how == 2 ? total : b_.apply(Op::Div, {total, invoke(call_, "sum", {shares})});
  }

 private:
  /// Each sample's loss, and what it adds to the divisor of their mean.
  using Losses = std::pair<Traced, Traced>;

  /// None, mean or sum, for which PyTorch still takes two older flags.
  [[nodiscard]] std::size_t reduction() const {
    if (!call_.has(3) && !call_.has(5)) return call_.choice(6, {"none", "mean", "sum"});
    if (call_.has(5) && !call_.flag(5)) return 0;
    return call_.has(3) && !call_.flag(3) ? 2 : 1;
  }

  [[nodiscard]] Losses of_labels(const Traced& target) const {
    if (target.dtype != DType::Int64 && target.dtype != DType::Int32 && target.dtype != DType::UInt8)
      call_.refuse(1, "int64 labels, or floating probabilities");
    const Traced given = b_.reshape(b_.convert(target, DType::Int64), greatest_.shape);
    const Traced counts = b_.apply(Op::NotEqual, {given, call_.scalar(4)});
    const Traced labels = b_.apply(Op::Where, {counts, given, 0});
    const Traced share = weights_ ? gather_elements(b_, b_.expand(*weights_, logits_.shape), dim_, labels)
                                  : b_.fill({1.0}, DType::Float32, labels.shape);
    const Traced gap = b_.apply(Op::Sub, {greatest_, gather_elements(b_, logits_, dim_, labels)});
    const Traced losses = smoothed(b_.apply(Op::Mul, {b_.apply(Op::Add, {gap, log_total_}), share}));
    return {b_.apply(Op::Where, {counts, losses, 0}), b_.apply(Op::Where, {counts, share, 0})};
  }

  [[nodiscard]] Losses of_probabilities(const Traced& target) const {
    if (call_.integer(4) >= 0) call_.refuse(4, "negative, since probabilities have no label to ignore");
    const Traced losses = summed_over_classes(weights_ ? b_.apply(Op::Mul, {target, *weights_}) : target);
    return {smoothed(losses), b_.fill({1.0}, DType::Float32, losses.shape)};
  }

  [[nodiscard]] Traced smoothed(const Traced& losses) const {
    if (!is_smoothed_) return losses;
    const Scalar smoothing = call_.scalar(7);
    const Traced uniform = summed_over_classes(weights_);
    return b_.apply(Op::Add, {b_.apply(Op::Mul, {losses, b_.operate(Operator::Subtract, {1, smoothing})}),
                              b_.apply(Op::Mul, {uniform, b_.operate(Operator::Divide, {smoothing, classes()})})});
  }

  /// The sum of -log p over the classes, each times its factor if there are any.
  [[nodiscard]] Traced summed_over_classes(const std::optional<Traced>& factors) const {
    const Term total = factors ? Term(b_.reduce(Reduction::Sum, *factors, {dim_})) : Term(classes());
    const Traced sum = b_.reduce(Reduction::Sum, factors ? b_.apply(Op::Mul, {logits_, *factors}) : logits_, {dim_});
    const Traced gaps = b_.apply(Op::Sub, {b_.apply(Op::Mul, {greatest_, total}), sum});
    return b_.apply(Op::Add, {gaps, b_.apply(Op::Mul, {log_total_, total})});
  }

  [[nodiscard]] Scalar classes() const { return count_of(b_, logits_, {dim_}); }

  const Call& call_;
  Builder& b_;
  Traced logits_;
  int dim_;
  std::optional<Traced> weights_;
  bool is_smoothed_ = false;
  Traced greatest_;
  Traced log_total_;
};

Value cross_entropy(const Call& call) { return CrossEntropy(call).run(); }

// Positions

template <bool lower>
Value triangle(const Call& call) {
  Builder& b = call.builder();
  const Traced x = call.tensor(0);
  if (x.rank() < 2) b.fail(fmt::format("{}() needs two dims, but the shape is {}", call.name(), describe(x.shape)));
  const Traced edge = b.apply(Op::Add, {unsqueeze(b, b.arange(x.shape.rbegin()[1]), 1), call.scalar(1)});
  const Traced column = b.arange(x.shape.back());
  const Traced outside = lower ? b.apply(Op::Less, {edge, column}) : b.apply(Op::Less, {column, edge});
  return invoke(call, "masked_fill", {x, outside, Scalar{false}});
}

Value outer(const Call& call) {
  Builder& b = call.builder();
  for (const std::size_t slot : {0, 1}) {
    if (call.tensor(slot).rank() != 1) call.refuse(slot, "a vector");
  }
  return b.apply(Op::Mul, {unsqueeze(b, call.tensor(0), 1), call.tensor(1)});
}

// Pointwise

Traced exponential_unit(const Call& call, const Term& alpha, const Term& width) {
  Builder& b = call.builder();
  const Traced x = as_float(call, 0);
  const Traced below = b.apply(Op::Mul, {b.apply(Op::Expm1, {b.apply(Op::Div, {x, width})}), alpha});
  return b.apply(Op::Where, {b.apply(Op::Less, {0, x}), x, below});
}

Value celu(const Call& call) {
  Value result = exponential_unit(call, call.scalar(1), call.scalar(1));
  if (call.flag(2)) call.builder().overwrite(call.tensor(0));
  return result;
}

Value selu(const Call& call) {
  constexpr double kAlpha = 1.6732632423543772;
  constexpr double kScale = 1.0507009873554805;
  Value result = call.builder().apply(Op::Mul, {exponential_unit(call, kAlpha, 1.0), kScale});
  if (call.flag(1)) call.builder().overwrite(call.tensor(0));
  return result;
}

Value prelu(const Call& call) {
  Builder& b = call.builder();
  const Traced x = as_float(call, 0);
  const Traced weight = call.tensor(1);
  Shape channels(x.shape.size(), 1);
  if (x.rank() > 1 && element_count(weight.shape) > 1) channels[1] = x.shape[1];
  if (element_count(weight.shape) != element_count(channels))
    call.refuse(1, "one slope, or one for each index of dim 1");
  return b.apply(Op::Where, {b.apply(Op::Less, {0, x}), x, b.apply(Op::Mul, {x, b.reshape(weight, channels)})});
}

Value softsign(const Call& call) {
  Builder& b = call.builder();
  const Traced x = as_float(call, 0);
  return b.apply(Op::Div, {x, b.apply(Op::Add, {b.apply(Op::Abs, {x}), 1})});
}

Value tanhshrink(const Call& call) {
  return call.builder().apply(Op::Sub, {call.term(0), call.builder().apply(Op::Tanh, {call.term(0)})});
}

Value softshrink(const Call& call) {
  Builder& b = call.builder();
  const Traced x = as_float(call, 0);
  return b.apply(Op::Sub, {x, invoke(call, "clamp", {x, b.operate(Operator::Minus, {call.scalar(1)}), call[1]})});
}

Value hardshrink(const Call& call) {
  Builder& b = call.builder();
  const Traced x = as_float(call, 0);
  return b.apply(Op::Where, {b.apply(Op::LessEqual, {b.apply(Op::Abs, {x}), call.scalar(1)}), 0, x});
}

Value log10(const Call& call) {
  return call.builder().apply(Op::Mul, {call.builder().apply(Op::Log, {call.term(0)}), std::numbers::log10e});
}

Value logit(const Call& call) {
  Builder& b = call.builder();
  Traced x = as_float(call, 0);
  if (call.has(1)) x = invoke(call, "clamp", {x, call[1], b.operate(Operator::Subtract, {1, call.scalar(1)})});
  return b.apply(Op::Log, {b.apply(Op::Div, {x, b.apply(Op::Sub, {1, x})})});
}

Value logaddexp(const Call& call) {
  Builder& b = call.builder();
  const Traced x = as_float(call, 0);
  const Traced y = as_float(call, 1);
  // Two infinities of one sign have no difference.
  const Traced gap = b.apply(Op::Where, {b.apply(Op::Equal, {x, y}), 0, b.apply(Op::Abs, {b.apply(Op::Sub, {x, y})})});
  return b.apply(Op::Add, {b.apply(Op::Maximum, {x, y}), b.apply(Op::Softplus, {b.apply(Op::Neg, {gap})})});
}

Value frac(const Call& call) {
  const Traced x = as_float(call, 0);
  return call.builder().apply(Op::Sub, {x, call.builder().apply(Op::Trunc, {x})});
}

Value softmin(const Call& call) {
  return invoke(call, "softmax", {call.builder().apply(Op::Neg, {call.term(0)}), call[1]});
}

Value count_nonzero(const Call& call) {
  return invoke(call, "sum", {call.builder().apply(Op::NotEqual, {call.term(0), 0}), call[1]});
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"norm", "input, p='fro', dim=None, keepdim=False", norm},
    {"torch.linalg.vector_norm", "x, ord=2, dim=None, keepdim=False", norm},
    {"normalize", "input, p=2.0, dim=1, eps=1e-12", normalize},
    {"cosine_similarity", "x1, x2, dim=1, eps=1e-8", cosine_similarity},
    {"mse_loss", "input, target, *, reduction='mean'", mse_loss},
    {"l1_loss", "input, target, *, reduction='mean'", l1_loss},
    {"smooth_l1_loss", "input, target, *, reduction='mean', beta=1.0", smooth_l1_loss},
    {"huber_loss", "input, target, reduction='mean', delta=1.0", huber_loss},
    {"binary_cross_entropy_with_logits", "input, target, weight=None, *, reduction='mean', pos_weight=None",
     binary_cross_entropy_with_logits},
    {"cross_entropy",
     "input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean', "
     "label_smoothing=0.0",
     cross_entropy},
    {"tril", "input, diagonal=0", triangle<true>},
    {"triu", "input, diagonal=0", triangle<false>},
    {"outer", "input, vec2", outer},
    {"celu", "input, alpha=1.0, inplace=False", celu},
    {"selu", "input, inplace=False", selu},
    {"prelu", "input, weight", prelu},
    {"softsign", "input", softsign},
    {"tanhshrink", "input", tanhshrink},
    {"softshrink", "input, lambd=0.5", softshrink},
    {"hardshrink", "input, lambd=0.5", hardshrink},
    {"log10", "input", log10},
    {"logit", "input, eps=None", logit},
    {"logaddexp", "input, other", logaddexp},
    {"frac", "input", frac},
    {"softmin", "input, dim", softmin},
    {"count_nonzero", "input, dim=None", count_nonzero},
});

}  // namespace

std::span<const FunctionRow> composite_functions() { return kRows; }

}  // namespace epifuse::tracer
