"""Says which 16-bit values a region rounds. The others stay float32, as they do in Inductor's loops."""

from __future__ import annotations

from torch._inductor import config

from epifuse.torch._expressions import HALVES, OPS, VIEWS, Kind
from epifuse.torch._flow import Value
from epifuse.torch._nodes import fake
from epifuse.torch._region import Region


def values_to_round(region: Region) -> set[Value]:
    """Those that must have their type's bits when the region reads them. Storing rounds by itself."""
    body = set(region.body)
    wanted = body if config.emulate_precision_casts else {*region.reach.products, *_stored(region), *_stepped(region)}
    computed_with: set[Value] = set()  # read by more than a store
    for value in reversed(region.body):
        if value in computed_with or not _moves_elements(value):
            computed_with.update(value.operands)

    rounded: set[Value] = set()
    too_fine: set[Value] = set()  # with more bits than their type has
    for value in region.body:
        if fake(value.node).dtype in HALVES and value.computes.op != "to_half":
            fits = value.computes.is_exact and too_fine.isdisjoint(value.operands)
            if not fits:
                (rounded if value in wanted and value in computed_with else too_fine).add(value)
    return rounded


def _moves_elements(value: Value) -> bool:
    """Into other places, and in the same type."""
    is_move = value.kind in (*VIEWS, Kind.CAT, Kind.COPY)
    return is_move and all(fake(operand.node).dtype == fake(value.node).dtype for operand in value.operands)


def _stored(region: Region) -> set[Value]:
    """A value has one set of bits: if it leaves the region, its readers inside see what the others do."""
    stored = set(region.outputs)
    for value in reversed(region.body):
        if value in stored and _moves_elements(value):
            stored.update(value.operands)
    return stored


def _stepped(region: Region) -> set[Value]:
    """What leads to a comparison, a `floor` or the like, so that masks and integers are eager's."""
    leading: set[Value] = set()
    for value in reversed(region.body):
        if value in leading or any(OPS[part.op].is_stepped for part in value.computes.walk()):
            leading.update(value.operands)
    return leading
