"""Stores a region's results straight into a static KV cache, where the graph would copy them there."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch
from torch.fx import Node

from epifuse.torch._expressions import FLOATS, Expr, Kind, read
from epifuse.torch._flow import Flow, Value
from epifuse.torch._nodes import arguments, fake, has_hint, op_name, same_shape
from epifuse.torch._region import Region

_DEEPEST = 4  # steps of arithmetic on the positions


def with_cache_writes(region: Region, flow: Flow) -> Region | None:
    """The region with each write that alone reads an output, if there is one."""
    body, outputs = set(region.body), list(region.outputs)
    for index, output in enumerate(region.outputs):
        source, views = output, []
        while len(source.users) == 1 and (user := next(iter(source.users))).kind is Kind.RESHAPE:
            views.append(source := user)
        write = _write(next(iter(source.users)), source, region, flow) if len(source.users) == 1 else None
        if write:
            positions = flow.values[write.computes.operands[1].node]
            body.update([*views, *_arithmetic(positions, write, _DEEPEST), write])
            outputs[index] = write
    if outputs == region.outputs:
        return None
    written = {value.node for value in outputs}
    stops = {value: reason for value, reason in region.reach.stops.items() if value.node not in written}
    in_order = sorted(body, key=lambda value: value.position)
    return Region(dataclasses.replace(region.reach, stops=stops), in_order, region.inputs, outputs)


def _write(user: Value, source: Value, region: Region, flow: Flow) -> Value | None:
    """`cache[:, :, positions] = source`, as a value that a program can compute."""
    first = region.reach.first
    if op_name(user.node) != "index_put" or user.epoch != first.epoch:
        return None
    if torch.are_deterministic_algorithms_enabled():  # stores to a repeated position would race
        return None
    given = arguments(user.node)
    cache, (*before, positions) = given["self"], given["indices"]
    if (
        given["accumulate"]
        or given["values"] is not source.node
        or any(before)
        or not _is_overwritten(cache, user.node)
    ):
        return None
    if positions is None or (fake(positions).dtype, fake(positions).dim()) != (torch.int64, 1):
        return None
    shape, whole = list(fake(cache).shape), fake(cache)
    shape[len(before)] = fake(positions).shape[0]
    is_alike = same_shape(shape, fake(source.node).shape) and fake(source.node).dtype == whole.dtype in FLOATS
    is_known = flow.values[positions].turn < first.turn and fake(positions).device == whole.device
    if not (is_alike and is_known and all(map(has_hint, whole.shape))):
        return None
    operands = read(cache, "load"), read(positions), read(source.node)
    expression = Expr("index_copy", operands, whole.dtype, tuple(whole.shape), (len(before),))
    return Value(user.node, user.position, user.epoch, expression, Kind.COPY, operands=[source])


def _is_overwritten(cache: Node, write: Node) -> bool:
    """Whether it is an input that becomes the write's result, and whose old contents nothing else reads."""
    others = [user for user in cache.users if user is not write and op_name(user) not in ("sym_size", "sym_stride")]
    is_copied_back = len(others) == 1 and op_name(others[0]) == "copy_" and others[0].args[:2] == (cache, write)
    return cache.op == "placeholder" and is_copied_back and same_shape(fake(cache).stride(), fake(write).stride())


def _arithmetic(value: Value, write: Value, depth: int) -> Iterator[Value]:
    """The steps that make the positions, which would otherwise take a kernel of their own."""
    if depth and value.kind in (Kind.POINTWISE, Kind.RESHAPE) and value.epoch == write.epoch:
        tensors = [fake(x.node) for x in (value, *value.operands)]
        if all(x.dtype == torch.int64 and x.device == fake(write.node).device for x in tensors):
            yield value
            for operand in value.operands:
                yield from _arithmetic(operand, write, depth - 1)
