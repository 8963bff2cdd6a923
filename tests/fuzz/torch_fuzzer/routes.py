"""The results that a right compiler may give.

A compiler may skip the rounding of any 16-bit value, sum in any order, and be a few float32 ulps off in any inexact op.
A comparison or a cancellation can magnify that without bound, so no fixed tolerance is both safe and sharp. Instead the
model's ATen ops are recorded once and replayed in float64, each time with other such choices: a route. Where all routes
agree, as they do on exact data, a result must be exact too.
"""

import itertools
import random
from dataclasses import dataclass

import torch
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .runs import call

aten = torch.ops.aten
_FLOATS = torch.bfloat16, torch.float16, torch.float32
_NOISE = 2.0**-22  # relative; two to four ulps of float32
_PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addbmm}
_SUMS = {*_PRODUCTS, aten.sum, aten.cumsum, aten.convolution}
_MEANS = {aten.mean, aten.var, aten.var_mean, aten.linalg_vector_norm}
# A GPU's functions keep to the bounds of docs/numbers.md. These are a third of them, since envelopes have margins.
_GPU_RELATIVE_ERROR, _GPU_ABSOLUTE_ERROR = 3e-6, 3e-7
_ROUGH_NEAR_ZERO = {aten.sin, aten.cos, aten.erf, aten.log}
_FUNCTIONS = {*_ROUGH_NEAR_ZERO, aten.exp, aten.expm1, aten.log1p, aten.tanh, aten.sigmoid}
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}


def _biased(bias, a, b, beta=1, alpha=1):
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product + bias * beta


def _convolution_backward(gradient, x, weight, bias_sizes, stride, *rest):
    """Along one dim, with no padding."""
    patches = x.unfold(2, weight.shape[2], stride[0])
    spare = (x.shape[2] - weight.shape[2]) % stride[0]
    of_x = torch.conv_transpose1d(gradient, weight, None, stride, 0, spare)
    gradients = of_x, torch.einsum("bot,bctk->ock", gradient, patches).contiguous(), gradient.sum((0, 2))
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, rest[-1], strict=True))


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None):
    return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)


def _grouped_mm(a, b, offs, bias=None, out_dtype=None):
    ranges = [slice(start, end) for start, end in itertools.pairwise([0, *offs.tolist()])]
    if b.dim() == 2:
        return torch.stack([a[:, own] @ b[own] for own in ranges])
    return torch.cat([a[own] @ matrix for own, matrix in zip(ranges, b, strict=True)])


def _multiplied_in_order(a, b):
    total = a.new_zeros(a.shape[0], b.shape[1])
    for column, row in zip(a.T, b, strict=True):
        total = torch.addr(total, column, row).float().to(total.dtype)
    return total


# Ops with a cancellation or a rounding inside them are recorded as their parts.
_COMPOSITES = """gelu gelu_backward silu silu_backward sigmoid_backward tanh_backward softplus softplus_backward elu
    elu_backward mish mish_backward hardswish glu glu_backward _softmax _softmax_backward_data _log_softmax
    _log_softmax_backward_data logsumexp native_layer_norm native_layer_norm_backward nll_loss_forward
    nll_loss_backward mse_loss mse_loss_backward addcmul lerp"""
_PARTS = get_decompositions([getattr(aten, name) for name in _COMPOSITES.split()])
_PARTS |= {aten.addmm.default: _biased, aten.baddbmm.default: _biased, aten._scaled_mm.default: _scaled_mm}
_PARTS[aten._grouped_mm.default] = _grouped_mm
_PARTS[aten.convolution_backward.default] = _convolution_backward


@dataclass(frozen=True)
class _View:
    storage: int
    dtype: torch.dtype
    geometry: tuple

    def of(self, storages):
        flat = storages[self.storage]
        return (flat if self.dtype in _FLOATS else flat.view(self.dtype)).as_strided(*self.geometry)


@dataclass(frozen=True)
class _Step:
    op: torch._ops.OpOverload
    arguments: tuple
    keywords: dict
    results: list
    promoted: torch.dtype | None
    """The float type to which a pointwise op converts its operands."""


def _widened(dtype):
    return torch.float64 if dtype in _FLOATS else dtype


class Tape(TorchDispatchMode):
    """The ops of all the calls of a model, on the CPU. Views are not ops: they are read from their storages."""

    def __init__(self, model):
        super().__init__()
        self._steps, self._first_contents, self._kept, self._tensors = [], {}, [], {}
        function, inputs = model.load()
        for m in model.sizes:
            arguments = inputs(m, "cpu")
            with self:
                tensors = call(model, function, arguments, m)
            self._tensors |= {name: self._view(tensor) for name, tensor in tensors.items()}

    def _view(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._first_contents:
            flat = torch.empty(0, dtype=tensor.dtype).set_(storage)
            self._first_contents[storage._cdata] = flat.to(_widened(flat.dtype), copy=True)
            self._kept.append(storage)  # or a later one could have its address
        return _View(storage._cdata, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        with self:
            if (results := _PARTS.get(op, op.decompose)(*arguments, **keywords)) is not NotImplemented:
                return results
        views = tree_map_only(torch.Tensor, self._view, (arguments, keywords))
        results = op(*arguments, **keywords)
        if not (op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags):
            tensors = [self._view(x) for x in tree_leaves(results) if torch.is_tensor(x)]
            promoted = None
            if torch.Tag.pointwise in op.tags and not op._schema.is_mutable:
                promoted = torch.result_type(*arguments) if op.overloadpacket in _COMPARISONS else tensors[0].dtype
            self._steps.append(_Step(op, *views, tensors, promoted if promoted in _FLOATS else None))
        return results

    def replay(self, route):
        storages = {key: contents.clone() for key, contents in self._first_contents.items()}
        for step in self._steps:
            route.take(step, storages)
        return {name: route.stored(view.of(storages), view.dtype) for name, view in self._tensors.items()}


class Float64:
    """The route that rounds nothing but casts to fp8 and to integers."""

    def take(self, step, storages):
        def read(x):
            if isinstance(x, _View):
                return self.operand(step, x, storages)
            return _widened(x) if isinstance(x, torch.dtype) else x

        arguments, keywords = tree_map(read, (step.arguments, step.keywords))
        results = filter(torch.is_tensor, tree_leaves(self.compute(step, arguments, keywords)))
        for view, result in zip(step.results, results, strict=True):
            view.of(storages).copy_(self.rounded(step, view, result) if view.dtype in _FLOATS else result)

    def operand(self, step, view, storages):
        tensor = view.of(storages)
        return tensor.double() if step.promoted and view.dtype != torch.bool else tensor

    def compute(self, step, arguments, keywords):
        return step.op(*arguments, **keywords)

    def rounded(self, step, view, result):
        return result

    def stored(self, tensor, dtype):
        return tensor


class Route(Float64):
    """Route 0 skips every rounding that may be skipped, route 1 none, and the others some.

    Every third route also magnifies its rounding errors. Otherwise the compiler's own route would be as likely as any
    here to be the only one that takes an element across a threshold.
    """

    def __init__(self, number, device):
        self._on_gpu = device != "cpu"
        self._random, self._generator = random.Random(number), torch.Generator().manual_seed(number)
        self._chance = number if number < 2 else self._random.choice([0.15, 0.5, 0.85])
        self._magnifies = number % 3 == 2
        self._unrounded_products = {}
        self._normed = set()  # the storages between a norm's scale and the next product
        self._from_labels = set()  # the storages between a scatter of labels and the next product

    def _rounds(self):
        return self._random.random() < self._chance

    def _noise(self, like, size):
        return torch.empty_like(like).uniform_(-size, size, generator=self._generator)

    def _noisy(self, tensor, size=_NOISE):
        return tensor * (1 + self._noise(tensor, size))

    def operand(self, step, view, storages):
        op = step.op.overloadpacket
        # A product is rounded before it is read, but a bias, or a sum of scaled products, may be added first.
        sums = op in (aten.add, aten.sub) or (op in (aten.mul, aten._to_copy) and len(self._unrounded_products) > 1)
        if sums and view.storage in self._unrounded_products and not self._rounds():
            storages = self._unrounded_products
        tensor = super().operand(step, view, storages)
        if op in _PRODUCTS:
            return self.stored(tensor, view.dtype).to(tensor.dtype)
        if step.promoted and view.dtype not in (step.promoted, torch.bool) and (op in _COMPARISONS or self._rounds()):
            return tensor.to(step.promoted).double()
        return tensor

    def compute(self, step, arguments, keywords):
        op = step.op.overloadpacket
        if step.op._schema.is_mutable:
            self._unrounded_products.pop(step.results[0].storage, None)
        arguments = self._as_around_a_norm(step, self._as_in_a_loss_head(step, arguments))
        if step.promoted:
            dtype = step.promoted if op in _COMPARISONS or self._rounds() else torch.float32
            arguments = tree_map_only(float, lambda x: torch.tensor(x, dtype=dtype).item(), arguments)
        if op in _SUMS | _MEANS and step.results[0].dtype in _FLOATS:
            # Rounding errors in a sum are small changes to its terms, however much of them cancels.
            magnitude = step.op(*tree_map_only(torch.Tensor, torch.abs, arguments), **keywords)
            if op in _MEANS or not torch.equal(magnitude.float().double().nan_to_num(), magnitude.nan_to_num()):
                arguments = tree_map_only(torch.Tensor, lambda x: self._noisy(x.double()), arguments)
            elif op is aten.mm and self._chance == 1:  # a sum that float32 holds may have partial sums that it does not
                return _multiplied_in_order(*arguments)
        is_atomic = self._on_gpu and op in (aten.scatter_add, aten.index_add)
        if is_atomic and step.results[0].dtype in (torch.bfloat16, torch.float16) and self._rounds():
            return self._added_atomically(step, *arguments, **keywords)
        return step.op(*arguments, **keywords)

    def _added_atomically(self, step, total, dim, index, source, **keywords):
        """As in eager mode on a GPU: in any order, and rounded after each addition."""
        for i in torch.randperm(source.shape[dim], generator=self._generator).tolist():
            place = index.narrow(min(dim, index.dim() - 1), i, 1)
            total = step.op(total, dim, place, source.narrow(dim, i, 1), **keywords)
            total = total.to(step.results[0].dtype).to(total.dtype)
        return total

    def _as_around_a_norm(self, step, arguments):
        """A bfloat16 operand may be rounded before a norm's scale, and so even where the normed value is exact."""
        op, views = step.op.overloadpacket, [x for x in step.arguments if isinstance(x, _View)]
        if op is aten.rsqrt or (op in (aten.mul, aten._to_copy) and any(x.storage in self._normed for x in views)):
            self._normed.update(view.storage for view in step.results)
        if op is aten.mm and views[0].storage in self._normed and views[0].dtype == torch.bfloat16 and self._rounds():
            return self._noisy(arguments[0], 2.0**-8), *arguments[1:]
        return arguments

    def _as_in_a_loss_head(self, step, arguments):
        """The gradient of 16-bit logits may be rounded before each row is scaled, and its scale once more.

        Its least elements may underflow: in bfloat16 below 2^-70 of the whole, and in float16 by one rounding in all.
        """

        def moved(x):
            sizes, rounding = x.double().nan_to_num(0, 0, 0).abs(), torch.finfo(views[0].dtype).eps / 2
            least = sizes.sum() * 2.0**-70 if views[0].dtype == torch.bfloat16 else sizes.mean() * rounding / 2
            return self._noisy(x.double(), rounding) + self._noise(x.double(), 1.0) * least

        op, views = step.op.overloadpacket, [x for x in step.arguments if isinstance(x, _View)]
        is_gradient = any(view.storage in self._from_labels for view in views)
        if op in (aten.scatter, aten.scatter_add) or (is_gradient and op not in _PRODUCTS):
            self._from_labels.update(view.storage for view in step.results)
        if is_gradient and op in _SUMS and views[0].dtype in (torch.bfloat16, torch.float16) and self._rounds():
            return tree_map_only(torch.Tensor, moved, arguments)
        return arguments

    def rounded(self, step, view, result):
        op, result = step.op.overloadpacket, result.double()
        noisy = self._noisy(result, _GPU_RELATIVE_ERROR if self._on_gpu and op in _FUNCTIONS else _NOISE)
        is_exact = result.float() == result
        if op in (aten.tanh, aten.erf):  # these never reach 1, though float64 says so: GELU's tail is not 0
            is_exact &= result.abs() != 1
        result = torch.where(is_exact, result, noisy)
        if self._on_gpu and op in _ROUGH_NEAR_ZERO:
            result = result + self._noise(result, _GPU_ABSOLUTE_ERROR)
        result = result.float().double()
        narrow = result.to(view.dtype).double()
        if op in _PRODUCTS:
            self._unrounded_products[view.storage] = result.flatten()
            return narrow
        if not self._rounds():
            return result
        if self._magnifies:
            return (narrow + (narrow - result).nan_to_num(0, 0, 0) * self._random.uniform(-3, 2)).float()
        return narrow

    def stored(self, tensor, dtype):
        return tensor.to(dtype)
