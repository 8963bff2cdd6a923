"""Whether fusing a region pays. The compiler estimates our kernels; here is what Inductor and cuBLAS are spared."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

import epifuse
from epifuse import _core
from epifuse._sparse import PANEL_BYTES, PANEL_K
from epifuse.torch._decodings import decoded_weights
from epifuse.torch._expressions import OPS, Expr, Kind
from epifuse.torch._flow import Value
from epifuse.torch._fusion import layout_of
from epifuse.torch._hidden_matmuls import is_hidden_matmul, is_woq_int8
from epifuse.torch._matmuls import import_matmul, operands_of
from epifuse.torch._nodes import arguments, count, fake, hint, op_name, static, stored_bytes
from epifuse.torch._outputs import is_returned
from epifuse.torch._products import is_copied_by_cat
from epifuse.torch._region import Demand, Reach, Region, demand
from epifuse.torch._sparse import dense_equivalent, sparse_operands
from epifuse.torch._target import Target

# Inductor's kernels on an H100, as sustained. Other GPUs differ mostly by a common factor.
_BYTES_IN_A_MICROSECOND = 2.7e6
_INSTRUCTIONS_IN_A_MICROSECOND = 2e7
_ELEMENTS_OF_A_BLOCK_IN_A_MICROSECOND = 4500
_LAUNCH = 2.0  # microseconds
_GROUPED_SETUP = 5.0  # the library's grouped matmul first describes each group, in a kernel of its own
_LONG_PRODUCT = 1000  # microseconds; beyond that ours were from 2% behind cuBLAS to 8% ahead, at the power cap
_FEW_ROWS = 128  # up to these a product is bound by its weights' bytes, whoever runs it
_SMALL_TILE = 128 * 128  # elements; a larger tile's step takes the tensor cores longer than it takes L2
_ROW_SUMS = 8.0  # for an earlier epilogue to take them, with its finishing kernel
_DEPENDENT_LAUNCH = 3.0  # an op starts up while the one before it ends, which the library's kernels do not
# The bytes of codes that PyTorch's int8 kernel reads at best, anew for each row, and that a tuned sum does.
_WOQ_BYTES_IN_A_MICROSECOND = 0.8e6
_SUMMED_BYTES_IN_A_MICROSECOND = 2.1e6
_INTERLEAVED_WEIGHTS_IN_A_MICROSECOND = 7e5  # a loop that stacks nibbles is bound by its instructions
# What cuBLAS takes beyond our fp8 product with no scales, at the least, if B's scales are by 128 x 128 or by 1 x 128.
_BLOCK_SCALES_EXCESS, _COLUMN_SCALES_EXCESS = 0.08, 0.4
# The libraries' sparse products, beside our bare one.
_SPARSE_LIBRARY_SLOWNESS = 1.02
_SPARSE_LIBRARY_START = 1.5  # microseconds


def saving(region: Region, estimate: _core.Estimate, target: Target, follows_fused_op: bool) -> float:
    """Microseconds; it may be negative. `follows_fused_op` says that an earlier op has the same A."""
    products = region.reach.products
    spared = sum(_library_time(node, product.term, target) for product in products for node in product.matmuls)
    spared += sum(decoding_time(product) - _time_to_store_codes(product) for product in products)
    spared += sum(map(_copy_time, products)) + _loop_time(region) - sum(map(_time_to_store, region.inputs))
    followers = follows_fused_op + len(products) - 1
    return spared + _DEPENDENT_LAUNCH * followers * target.is_hopper - estimate.microseconds


def is_slow_route(region: Region, estimate: _core.Estimate) -> bool:
    """The compiler takes any view, but some only by way of memory, or with stores that are scattered."""
    product_bytes = sum(product.bytes for product in region.reach.products)
    slow_bytes = estimate.temporary_bytes + estimate.scattered_bytes - sum(x.bytes for x in _written_to_caches(region))
    return bool(region.work) and 8 * slow_bytes > product_bytes


def time_of_cache_writes(region: Region) -> float:
    """Of Inductor's kernels for them."""
    return sum(map(time_of_pass, _written_to_caches(region)))


def _written_to_caches(region: Region) -> list[Value]:
    return [output.operands[0] for output in region.outputs if output.computes.op == "index_copy"]


def time_of_pass(value: Value) -> float:
    """Of a kernel of Inductor's that reads so many bytes, and writes as many."""
    return _LAUNCH + 2 * value.bytes / _BYTES_IN_A_MICROSECOND


def saving_by_norms_gradient(matmuls: Sequence[Node], target: Target) -> float:
    """If the sum of these matmuls took a norm's gradient as its epilogue, before there is a region to ask about."""
    (m, n), k = map(hint, fake(matmuls[0]).shape), sum(hint(fake(operands_of(x)[0]).shape[1]) for x in matmuls)
    shapes = (m, k), (k, n), (m, n), (m, n), (m, 1), (m, 1), (n,)
    operands = tuple(
        layout_of(torch.empty(shape, dtype=torch.bfloat16, device="meta"), target.device) for shape in shapes
    )
    fused = _norms_gradient()._program.estimate(operands, {}, target.arch).microseconds
    # Inductor's loop reads each term, x and the residual's gradient, and writes the result.
    loop = 2 * _LAUNCH + (len(matmuls) + 3) * stored_bytes(matmuls[0]) / _BYTES_IN_A_MICROSECOND
    return sum(_library_time(node, import_matmul(node), target) for node in matmuls) + loop - fused - _ROW_SUMS


@functools.cache
def _norms_gradient() -> epifuse.Fused:
    return epifuse.fuse(
        "def f(a, b, x, other, scale, total, gain):\n"
        "    dh = a @ b\n"
        "    return other + dh * gain * scale + x * total, (dh * x * scale).sum(0)"
    )


def is_competitive(product: Value, target: Target) -> bool:
    """Whether our bare product is about as fast as the library's."""
    return target.is_gpu and all(_has_fast_kernel(node, target) for node in product.matmuls)


def _has_fast_kernel(matmul: Node, target: Target) -> bool:
    return target.is_hopper and (fake(operands_of(matmul)[0]).dtype != torch.float32 or target.uses_tf32)


def _library_time(matmul: Node, term: Expr, target: Target) -> float:
    """That of our own bare product, or of its transpose, less a margin."""
    if is_hidden_matmul(matmul):
        return 0  # its decoding's time is all
    if sparse_operands(matmul):
        return _sparse_library_time(matmul, target)
    options = {"tf32": target.uses_tf32, "fast_accum": arguments(matmul).get("use_fast_accum", False)}
    result, offsets = fake(matmul), arguments(matmul).get("offs")
    operands = tuple(layout_of(fake(x), target.device) for x in [*operands_of(matmul), *filter(None, [offsets])])
    texts = ["def f(a, b, ends): return torch._grouped_mm(a, b, ends)" if offsets else "def f(a, b): return a @ b"]
    # Our tiles fit the columns more closely than the rows, and the library's fit either.
    if not offsets and hint(result.shape[-2]) > _FEW_ROWS:
        texts.append("def f(a, b): return b.mT @ a.mT")
    programs = [_bare_product(text, result.dtype if result.is_floating_point() else None, **options) for text in texts]
    estimates = [program._program.estimate(operands, {}, target.arch) for program in programs]
    bare = min(estimates, key=operator.attrgetter("product_microseconds"))
    margin = _margin(matmul, bare, target)
    if term.op == "scaled_mm" and target.is_hopper:
        _, b, _, scale_b = term.operands
        margin = -_COLUMN_SCALES_EXCESS if 128 * hint(scale_b.numel) >= hint(b.numel) else -_BLOCK_SCALES_EXCESS
    # Rows that are no multiple of 16 bytes leave the library with a slow kernel.
    is_unaligned = (static(result.shape[-1]) or 0) * result.element_size() % 16 and hint(result.shape[-1]) > 128
    # The library takes a vector as a bias. A matrix it first copies into the result.
    addend = matmul.args[0] if op_name(matmul) in ("addmm", "baddbmm") else None
    is_copied = isinstance(addend, Node) and stored_bytes(addend) == stored_bytes(matmul) and hint(result.shape[-2]) > 1
    copy = is_copied * (_LAUNCH + 2 * stored_bytes(matmul) / _BYTES_IN_A_MICROSECOND)
    setup = _GROUPED_SETUP * bool(offsets)
    return bare.product_microseconds * (1.2 if is_unaligned else 1 - margin) + copy + setup


def _margin(matmul: Node, bare: _core.Estimate, target: Target) -> float:
    """The share of our bare product's time by which the library's is shorter."""
    if not _has_fast_kernel(matmul, target):
        return 0.33
    if arguments(matmul).get("offs"):  # the library pads each group to 256 rows
        return -0.2
    a = fake(operands_of(matmul)[0])
    if a.element_size() == 2:
        # One wave of small tiles with a deep K is bound by L2, which the library's larger clusters spare.
        is_small = bare.tiles <= bare.sms and count(matmul) <= bare.tiles * _SMALL_TILE
        if is_small and hint(a.shape[-2]) > _FEW_ROWS and hint(a.shape[-1]) > 2048:
            return 0.08
        if bare.product_microseconds > _LONG_PRODUCT:
            return -0.01
    return 0.015


def _sparse_library_time(matmul: Node, target: Target) -> float:
    """We use the sparse tensor cores only on Hopper."""
    a, b = dense_equivalent(matmul)
    k, n = map(hint, b.shape)
    metadata = b.new_empty(-(-k // PANEL_K), n, PANEL_BYTES, dtype=torch.uint8)
    operands = tuple(layout_of(x, target.device) for x in (a, b.new_empty(n, k // 2), metadata))
    bare = _bare_sparse_product()._program.estimate(operands, {}, target.arch).product_microseconds
    return _SPARSE_LIBRARY_SLOWNESS * bare + _SPARSE_LIBRARY_START if target.is_hopper else bare / 2


@functools.cache
def _bare_sparse_product() -> epifuse.Fused:
    return epifuse.fuse("def f(x, values, metadata): return F.linear(x, unpack_sparse(values, metadata))")


@functools.cache
def _bare_product(text: str, out_dtype: torch.dtype | None, tf32: bool, fast_accum: bool) -> epifuse.Fused:
    return epifuse.fuse(text, out_dtype=out_dtype, tf32=tf32, fast_accum=fast_accum)


def decoding_time(product: Value) -> float:
    """Inductor writes a dense copy of each decoded weight, unless it has a kernel that decodes and multiplies."""
    weights, matmul = decoded_weights(product.computes), product.matmuls[0]
    codes = sum(stored_bytes(node) for weight in weights for node in weight.nodes())
    if is_woq_int8(matmul):
        rows = count(matmul) // max(hint(fake(matmul).shape[-1]), 1)
        return _LAUNCH + rows * codes / _WOQ_BYTES_IN_A_MICROSECOND
    if is_hidden_matmul(matmul):  # its loop takes in the work before and after it, so it has no launch of its own
        return codes / _SUMMED_BYTES_IN_A_MICROSECOND
    dense = sum(hint(weight.numel) * weight.dtype.itemsize for weight in weights)
    stacked = sum(hint(weight.numel) for weight in weights if weight.find(Kind.CAT))
    time = max((codes + dense) / _BYTES_IN_A_MICROSECOND, stacked / _INTERLEAVED_WEIGHTS_IN_A_MICROSECOND)
    return _LAUNCH * len(weights) + time


def _time_to_store_codes(product: Value) -> float:
    """Of those that Inductor would compute as it decodes them, such as the chosen experts'."""
    read = {node for weight in decoded_weights(product.computes) for node in weight.nodes()}
    return sum(_time_to_store(operand) for operand in product.operands if operand.node in read)


def _copy_time(product: Value) -> float:
    """Of the pads, cats and gathers that only the library needs. A loop pads what it makes on the way."""
    loaded = product.computes.nodes("load")
    copied = []
    for operand in {operand for node in product.matmuls for operand in operands_of(node)}.difference(loaded):
        if op_name(operand) == "constant_pad_nd":
            copied += [x for x in product.operands if x.node is operand.args[0] and not x.base.looped]
    decoding = {part for weight in decoded_weights(product.computes) for part in weight.walk()}
    for part in (part for cat in product.computes.find(Kind.CAT) if cat not in decoding for part in cat.operands):
        copied += [
            x for x in product.operands if part.op != "to_half" and x.node in part.nodes() and is_copied_by_cat(x)
        ]
    # Inductor would also copy a product that the user gets out of its padding.
    unpadded = product.bytes * (op_name(product.node) == "slice" and is_returned(product))
    gathered = sum(hint(x.numel) * x.dtype.itemsize for x in product.term.walk() if x.op == "index")
    return (
        _LAUNCH * len(copied)
        + (2 * sum(stored_bytes(x.node) for x in copied) + unpadded + gathered) / _BYTES_IN_A_MICROSECOND
    )


def _loop_time(region: Region) -> float:
    """What Inductor's loops are spared."""
    reach, work = region.reach, region.work
    reductions = [value for value in work if value.kind is Kind.REDUCTION and reach.members.get(value)]
    moved = sum(stored_bytes(value.node) for value in region.inputs) + sum(value.bytes for value in region.outputs)
    moved += sum(_traffic_unfused(product, reach) - product.bytes for product in reach.products) - _traffic_fused(
        region
    )
    time = moved / _BYTES_IN_A_MICROSECOND + sum(map(_second_pass, reductions))
    time += sum(map(_serial_time, reductions))
    if any(demand(value, reach) & Demand.NEAR_LOOP for value, is_reduced in reach.members.items() if not is_reduced):
        if any(
            stop.looped and stop.turn <= reach.products[-1].turn for stop in reach.stops
        ):  # no later matmul takes it
            # It stays, with less to do. Where it took two passes, it did that work in both.
            share = 0.5 + any(map(_second_pass, reductions))
            time += share * sum(map(_instructions, work)) / _INSTRUCTIONS_IN_A_MICROSECOND
    elif any(value.is_in_memory for value in work):
        time += _LAUNCH * (1 + bool(reductions))
    return time


def _serial_time(reduction: Value) -> float:
    """Inductor splits no `argmax` over several blocks, so one block walks each whole row."""
    reduced = reduction.computes.find(Kind.REDUCTION)[0]
    length = hint(reduced.operands[0].numel) // max(hint(reduced.numel), 1)
    return length / _ELEMENTS_OF_A_BLOCK_IN_A_MICROSECOND if reduced.op in ("argmax", "argmin") else 0


def _instructions(value: Value) -> int:
    parts = (part for part in value.computes.walk() if part.operands)
    return sum(OPS[part.op].cost * max(hint(x.numel) for x in (part, *part.operands)) for part in parts)


def _time_to_store(operand: Value) -> float:
    """An input that Inductor would have kept in registers needs a write, and perhaps a kernel and a read of its own."""
    if operand.is_in_memory:
        return 0
    write = stored_bytes(operand.node) / _BYTES_IN_A_MICROSECOND
    # In a residual stream that write is the price of a start: the next layer finds its input stored.
    return write / 2 if len(list(operand.base.readers())) > 1 else 2 * write + _LAUNCH


def pays_to_reduce(reduction: Value) -> bool:
    """A reduction that feeds back comes almost free in the loop that it feeds, unless that loop must read twice."""
    return not _feeds_loop(reduction) or _second_pass(reduction) > 1.5 * _LAUNCH


def _feeds_loop(reduction: Value) -> bool:
    elements = hint(reduction.computes.find(Kind.REDUCTION)[0].operands[0].numel)
    seen, waiting = {reduction}, [reduction]
    while waiting:
        for user in waiting.pop().users:
            if user.looped and user.depth <= reduction.depth and user not in seen:
                if isinstance(user.node.meta.get("val"), torch.Tensor) and count(user.node) >= elements:
                    return True
                seen.add(user)
                waiting.append(user)
    return False


def _second_pass(reduction: Value) -> float:
    """Short rows stay in registers between the passes, and longer ones partly in L2."""
    if not _feeds_loop(reduction):
        return 0
    reduced = reduction.computes.find(Kind.REDUCTION)[0]
    elements = hint(reduced.operands[0].numel)
    length = elements // max(hint(reduced.numel), 1)
    share = 0 if length <= 4096 else 0.5 if length <= 8192 else 1
    return share * 2 * elements / _BYTES_IN_A_MICROSECOND


def _traffic(stored: Value, wanted: Demand) -> int:
    """The bytes that storing a value moves, beyond those of a result that has to be in memory anyway."""
    is_near = bool(wanted & Demand.NEAR_LOOP)
    is_needed = wanted & (Demand.MEMORY | Demand.CAT) or (is_near and wanted & Demand.FAR_LOOP)
    return stored.bytes * (is_near if is_needed else 2)


def _traffic_unfused(product: Value, reach: Reach) -> int:
    wanted = _demand_of_views(product, reach)
    if any(reader in reach.members for reader in product.readers()):
        wanted |= Demand.NEAR_LOOP
    # The library writes into no cat through a view.
    if Demand.CAT in wanted and Demand.CAT not in demand(product, reach):
        wanted = wanted & ~Demand.CAT | Demand.NEAR_LOOP
    if len(product.matmuls) == 1:
        return _traffic(product, wanted)
    # A loop reads each term of a sum, and writes the sum only if that is needed.
    terms = sum(map(stored_bytes, product.matmuls))
    return terms + product.bytes * (2 if wanted & Demand.STORE else 1)


def _traffic_fused(region: Region) -> int:
    reach = region.reach
    redone: set[Value] = set()  # the loops that stay read these, or compute them
    for value in reversed(reach.members):
        if demand(value, reach) & Demand.NEAR_LOOP or any(x in redone and x not in region.outputs for x in value.users):
            redone.add(value)
    near = {output: Demand.NEAR_LOOP if output in redone else Demand.NONE for output in region.outputs}
    return sum(_traffic(output, _demand_of_views(output, reach) | near[output]) for output in region.outputs)


def _demand_of_views(value: Value, reach: Reach) -> Demand:
    views = (_demand_of_views(user, reach) for user in value.users if user.is_view and user in reach.members)
    return functools.reduce(operator.or_, views, demand(value, reach))
