"""Whether fusing a region pays: the time of the memory traffic and launches that it saves, against what it adds."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from epifuse.torch._flow import Value
from epifuse.torch._forms import Kind
from epifuse.torch._matmuls import Matmul
from epifuse.torch._nodes import Size, count, fake, hint, static, stored_bytes
from epifuse.torch._parts import is_copied_by_cat, parts_of_a
from epifuse.torch._region import (
    Demand,
    Reach,
    Region,
    base_of,
    demand,
    dense_bytes,
    is_returned,
    reduced_length,
    stored_strides,
)

# An H100's, as sustained; in microseconds. Other GPUs differ mostly by a common factor.
_BYTES_IN_A_MICROSECOND = 2.7e6
_L2_BYTES_IN_A_MICROSECOND = 7e6
_FLOPS_IN_A_MICROSECOND = {"8-bit": 1.3e9, "16-bit": 6.8e8, "tf32": 3.3e8, "float32": 5e7}
_INSTRUCTIONS_IN_A_MICROSECOND = 2e7
_LAUNCH = 2.0
_DEPENDENT_LAUNCH = 3.0  # an op starts up while the one before it ends, which the library's kernels do not
_FINISHING_KERNEL = 3.0
_SPLIT_K = 3.5  # more than the library takes to add up the parts
_TILE = 128


@dataclass(frozen=True)
class Gpu:
    is_hopper: bool
    multiprocessors: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None unless epifuse has kernels for the device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    facts = torch.cuda.get_device_properties(device)
    return Gpu(facts.major == 9, facts.multi_processor_count) if facts.major >= 8 else None


def uses_tf32(matmul: Matmul) -> bool:
    a = fake(matmul.a)
    return a.dtype == torch.float32 and a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_competitive(matmul: Matmul) -> bool:
    """Whether our bare product is about as fast as the library's."""
    gpu = gpu_of(fake(matmul.a).device)
    return gpu is not None and _handicap(matmul, gpu) < 0.2


def saving(region: Region, gpu: Gpu, *, follows_fused_op: bool) -> float:
    """Microseconds; it may be negative. `follows_fused_op` says that an earlier op has the same A."""
    reach, matmul = region.reach, region.reach.matmul.matmul
    assert matmul
    work = [value for value in region.body if value.form and not value.is_view]
    reductions = [value for value in work if value.kind is Kind.REDUCTION and reach.members.get(value)]
    saved = (_traffic_unfused(reach) - _traffic_fused(region)) / _BYTES_IN_A_MICROSECOND
    saved += sum(map(_second_pass, reductions)) - _FINISHING_KERNEL * bool(reductions)
    saved -= sum(_time_to_store(operand) + _time_to_reread(operand, matmul) for operand in region.inputs)

    arithmetic = sum(map(_instructions, work)) / _INSTRUCTIONS_IN_A_MICROSECOND
    saved -= arithmetic * min(1, arithmetic / _product_time(matmul))  # the rest hides behind the next tile's product
    if any(demand(value, reach) & Demand.NEAR_LOOP for value, is_reduced in reach.members.items() if not is_reduced):
        if any(stop.looped and stop.turn == reach.matmul.turn for stop in reach.stops):  # no later matmul takes it
            saved += 0.5 * arithmetic  # the loop stays, with less to do
    elif any(value.is_in_memory for value in work):
        saved += _LAUNCH * (1 + bool(reductions))
    saved += sum(_time_to_copy(part.node) for part in parts_of_a(reach.matmul) if is_copied_by_cat(part))
    if follows_fused_op and gpu.is_hopper:
        saved += _DEPENDENT_LAUNCH
    return saved + _product_saving(matmul, gpu) + _padding_saving(reach.matmul) + _alignment_saving(region)


def _instructions(value: Value) -> int:
    assert value.form
    return value.form.cost * max(count(each.node) for each in [value, *value.operands])


def _time_to_store(operand: Value) -> float:
    """An input that Inductor would have kept in registers needs a write, and perhaps a kernel and a read of its own."""
    if operand.is_in_memory:
        return 0
    write = stored_bytes(operand.node) / _BYTES_IN_A_MICROSECOND
    # In a residual stream that write is the price of a start: the next layer finds its input stored.
    return write / 2 if len(list(base_of(operand).readers())) > 1 else 2 * write + _LAUNCH


def _time_to_reread(operand: Value, matmul: Matmul) -> float:
    """A table that is smaller than the product and no vector, such as RoPE's, comes from L2 anew for every tile."""
    tensor, cells = fake(operand.node), count(matmul.node)
    width = hint(tensor.shape[-1]) if tensor.dim() else 1
    if width <= 1 or not width * max(1, matmul.mnk[0] // _TILE) < count(operand.node) <= cells // 4:
        return 0
    return cells * tensor.element_size() / _L2_BYTES_IN_A_MICROSECOND


def pays_to_reduce(reduction: Value) -> bool:
    """A reduction that feeds back comes almost free in the loop that it feeds, unless that loop must read twice."""
    return not _feeds_loop(reduction) or _second_pass(reduction) > _FINISHING_KERNEL


def _feeds_loop(reduction: Value) -> bool:
    seen, waiting = {reduction}, [reduction]
    while waiting:
        for user in waiting.pop().users:
            if user.looped and user.depth <= reduction.depth and user not in seen:
                if isinstance(user.node.meta.get("val"), torch.Tensor) and count(user.node) >= count(
                    reduction.operands[0].node
                ):
                    return True
                seen.add(user)
                waiting.append(user)
    return False


def _second_pass(reduction: Value) -> float:
    """Short rows stay in registers between the passes, and longer ones partly in L2."""
    if not _feeds_loop(reduction):
        return 0
    length = reduced_length(reduction)
    share = 0 if length <= 4096 else 0.5 if length <= 32768 else 1
    return share * 2 * count(reduction.operands[0].node) / _BYTES_IN_A_MICROSECOND


def _traffic(stored: Value, wanted: Demand) -> int:
    """The bytes that storing a value moves, beyond those of a result that has to be in memory anyway."""
    near = bool(wanted & Demand.NEAR_LOOP)
    needed = wanted & (Demand.MEMORY | Demand.CAT) or (near and wanted & Demand.FAR_LOOP)
    return dense_bytes(stored) * (near if needed else 2)


def _traffic_unfused(reach: Reach) -> int:
    product = reach.matmul
    wanted = _demand_of_views(product, reach)
    if any(value is not product and not value.is_view for value in reach.members):
        wanted |= Demand.NEAR_LOOP
    if Demand.CAT in wanted and Demand.CAT not in demand(
        product, reach
    ):  # the library writes into no cat through a view
        wanted = wanted & ~Demand.CAT | Demand.NEAR_LOOP
    return _traffic(product, wanted)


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


def _product_time(matmul: Matmul) -> float:
    a = fake(matmul.a)
    precision = {1: "8-bit", 2: "16-bit", 4: "tf32" if uses_tf32(matmul) else "float32"}[a.element_size()]
    arithmetic = 2 * count(matmul.node) * matmul.mnk[2] / _FLOPS_IN_A_MICROSECOND[precision]
    memory = sum(map(stored_bytes, (matmul.a, matmul.b, matmul.node))) / _BYTES_IN_A_MICROSECOND
    return max(arithmetic, memory) + _LAUNCH


def _handicap(matmul: Matmul, gpu: Gpu) -> float:
    """The share by which our bare product may be slower. The library has more kernels for shapes that fill no GPU."""
    if not gpu.is_hopper or (fake(matmul.a).dtype == torch.float32 and not uses_tf32(matmul)):
        return 0.5
    # Rows that start in the middle of a 32-byte sector take more reads of L2.
    straddling = sum(_has_aligned_rows(x, 16) and not _has_aligned_rows(x, 32) for x in map(fake, (matmul.a, matmul.b)))
    return (0.015 if _fills(matmul, gpu) else 0.1) + 0.125 * straddling * (matmul.mnk[2] > _TILE)


def _fills(matmul: Matmul, gpu: Gpu) -> bool:
    m, n, _ = matmul.mnk
    tiles = count(matmul.node) // max(m * n, 1) * math.ceil(m / _TILE) * math.ceil(n / _TILE)
    return tiles >= 0.7 * gpu.multiprocessors


def _product_saving(matmul: Matmul, gpu: Gpu) -> float:
    saved = -_handicap(matmul, gpu) * _product_time(matmul)
    if not _fills(matmul, gpu) and matmul.mnk[2] >= 4096:
        saved -= _SPLIT_K
    for operand, inner in ((matmul.a, -1), (matmul.b, -2)):
        if not _is_read_in_place(fake(operand), inner):
            saved -= _time_to_copy(operand)
    return saved


def _time_to_copy(node: Node) -> float:
    return _LAUNCH + 2 * stored_bytes(node) / _BYTES_IN_A_MICROSECOND


def _padding_saving(product: Value) -> float:
    """Padding is a copy of an operand, unless a loop makes that operand and pads it on the way."""
    assert product.matmul
    padded = (operand for operand in product.operands if operand.node in product.matmul.unpadded)
    return sum(_time_to_copy(operand.node) for operand in padded if not base_of(operand).looped)


def _alignment_saving(region: Region) -> float:
    """What comes of a product whose rows are not a multiple of 16 bytes."""
    product, matmul = region.reach.matmul, region.reach.matmul.matmul
    assert matmul
    result = fake(product.node)
    if (static(result.shape[-1]) or 0) * result.element_size() % 16 == 0 or matmul.mnk[1] <= _TILE:
        return 0
    if matmul.b not in matmul.unpadded:  # the library is left with a slow kernel
        return 0.2 * _product_time(matmul)
    # Inductor would copy a product that the user gets out of its padding, and our unaligned stores are slower.
    unaligned = (x for x in region.outputs if not _are_aligned(stored_strides(x), fake(x.node).element_size(), 16))
    saved = dense_bytes(product) * is_returned(product) - 0.7 * sum(map(dense_bytes, unaligned))
    return saved / _BYTES_IN_A_MICROSECOND


def _has_aligned_rows(tensor: torch.Tensor, alignment: int) -> bool:
    return _are_aligned(tensor.stride(), tensor.element_size(), alignment)


def _are_aligned(strides: Sequence[Size], element_size: int, alignment: int) -> bool:
    return all(stride == 1 or stride * element_size % alignment == 0 for stride in map(hint, strides))


def _is_read_in_place(operand: torch.Tensor, inner: int) -> bool:
    """Only 16-bit operands may be contiguous along their outer dim."""
    strides = [hint(stride) * operand.element_size() for stride in operand.stride()]
    for dim in (-1, -2) if operand.element_size() == 2 else (inner,):
        others = [stride for index, stride in enumerate(strides) if index != dim % operand.dim()]
        if strides[dim] == operand.element_size() and all(stride % 16 == 0 for stride in others):
            return True
    return False
