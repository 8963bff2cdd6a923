"""Says whether a compiled model is worse than plain Inductor's, and how."""

import functools
import itertools
from dataclasses import dataclass

import torch

from .routes import Float64, Route, Tape
from .runs import run_compiled, run_eager

_ROUTES = 3, 12, 60, 240  # how many have been replayed at each look; most results are within the first few


@dataclass(frozen=True)
class Subject:
    """What is tested."""

    backend: str = "epifuse"
    force: bool = True
    device: str = "cpu"
    codegen: bool = False

    @property
    def options(self):
        return {"epifuse.force": True} if self.backend == "epifuse" and self.force else {}


@dataclass(frozen=True)
class Fault:
    kind: str
    detail: str


@dataclass(frozen=True)
class Verdict:
    fault: Fault | None = None
    fused_ops: int = 0
    excused: bool = False
    """It would have a fault, but that plain Inductor has the same."""


class Envelope:
    """For each element of one result, the values that right routes have given."""

    def __init__(self, eager):
        self._dtype, self._is_float = eager.dtype, eager.is_floating_point()
        self._low = self._high = self._numbers(eager)
        self._kinds = self._kind(self._low)

    def _numbers(self, tensor):
        return tensor.cpu().double() if self._is_float else tensor.cpu().long()

    @staticmethod
    def _kind(x):
        return x.isfinite() + 2 * x.isposinf() + 4 * x.isneginf() + 8 * x.isnan()

    def add(self, tensor, is_a_route=True):
        """float64 is no route: a float may come close to it, but may not miss an overflow as it does."""
        x = self._numbers(tensor)
        if is_a_route:
            self._kinds |= self._kind(x)
        if is_a_route or self._is_float:
            self._low, self._high = torch.fmin(self._low, x), torch.fmax(self._high, x)

    def outside(self, tensor):
        """A mask of the elements that are wrong."""
        x, width = self._numbers(tensor), self._high - self._low
        if not self._is_float:
            return (width == 0) & (x != self._low)
        # An element's own errors may be small by luck, so the typical element's are allowed too.
        margin = width + width.nan_to_num(0, 0).median()
        ulp = torch.where(width > 0, torch.finfo(self._dtype).eps, 2.0**-22)
        margin += ulp * x.abs() + 4 * torch.finfo(torch.float32).tiny
        within = (self._low - margin <= x) & (x <= self._high + margin) | width.isinf()
        return (self._kind(x) & self._kinds == 0) | (x.isfinite() & ~within)

    def excess(self, tensor):
        """How far the furthest element is outside."""
        x = self._numbers(tensor).double()
        distance = torch.maximum(self._low - x, x - self._high).nan_to_num(torch.inf, torch.inf, torch.inf)
        return distance[self.outside(tensor)].max()

    def describe(self, tensor, eager):
        wrong = self.outside(tensor)
        at = tuple(wrong.nonzero()[0].tolist())
        got, want, low, high = (self._numbers(x)[at].item() for x in (tensor, eager, self._low, self._high))
        count = f"{wrong.sum()} of {wrong.numel()} elements are wrong"
        return f"{count}; {list(at)} is {got:.9g}, eager's {want:.9g}, and right ones are {low:.9g} to {high:.9g}"


def _layout(tensor):
    strides = [stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.dtype, list(tensor.shape), strides


def _aliases(run):
    pairs = itertools.combinations(run.tensors.items(), 2)
    return {(a, b) for (a, x), (b, y) in pairs if x.untyped_storage()._cdata == y.untyped_storage()._cdata}


def _equal(x, y):
    x, y = (z.float() if z.is_floating_point() else z for z in (x, y))
    return bool(((x == y) | (x.isnan() & y.isnan())).all())


def _envelopes_missed(model, ours, eager, device):
    """The envelope of each result that is outside its own."""
    missed = {name: Envelope(x) for name, x in eager.tensors.items() if not _equal(x, ours.tensors[name])}
    if missed:
        tape = Tape(model)
        exact = tape.replay(Float64())
        for name, envelope in missed.items():
            envelope.add(exact[name], is_a_route=False)
    for number in range(_ROUTES[-1]):
        if not missed:
            break
        tensors = tape.replay(Route(number, device))
        for name, envelope in missed.items():
            envelope.add(tensors[name])
        if number + 1 in _ROUTES:
            missed = {name: envelope for name, envelope in missed.items() if envelope.outside(ours.tensors[name]).any()}
    return missed


def _summary(error):
    return f"{type(error).__name__}: {str(error).strip()[:600]}"


def _faults(model, ours, eager, device):
    """Each fault, with a test of whether another run has it too."""
    for warning in ours.warnings:
        yield Fault("warning", warning), lambda other: False
    if eager.error and not ours.error:
        yield Fault("no error", f"eager raises {_summary(eager.error)}"), lambda other: not other.error
    if ours.error and not eager.error:
        yield Fault("error", _summary(ours.error)), lambda other: type(other.error) is type(ours.error)
    if ours.error or eager.error:
        return
    if names := ours.tensors.keys() ^ eager.tensors.keys():
        yield Fault("gradients", f"{names} differ"), lambda other: other.tensors.keys() == ours.tensors.keys()
        return
    for name, want in eager.tensors.items():
        if (got := _layout(ours.tensors[name])) != _layout(want):
            fault = Fault("layout", f"{name} has {got}, and eager's {_layout(want)}")
            yield fault, lambda other, name=name, got=got: not other.error and _layout(other.tensors[name]) == got
            if got[:2] != _layout(want)[:2]:
                return
    for pair in _aliases(ours) - _aliases(eager):
        yield Fault("alias", " shares memory with ".join(pair)), lambda other, pair=pair: pair in _aliases(other)
    for name, envelope in _envelopes_missed(model, ours, eager, device).items():
        fault = Fault("value", f"{name}: {envelope.describe(ours.tensors[name], eager.tensors[name])}")
        yield fault, functools.partial(_is_as_wrong, name, envelope, ours.tensors[name])


def _is_as_wrong(name, envelope, ours, other):
    """Whether about as many elements of another run's result are outside the envelope, and about as far."""
    if other.error or not (count := envelope.outside(theirs := other.tensors[name]).sum()):
        return False
    return envelope.outside(ours).sum() <= 3 * count and envelope.excess(ours) <= 3 * envelope.excess(theirs)


def judge(model, subject, ask_inductor=True, announce=lambda stage: None):
    """Plain Inductor takes seconds to compile a model, so it is asked only about a fault.

    `announce` is told what runs next, for the case that it kills the process.
    """
    announce("eager")
    # On a GPU a bad label ends the CUDA context, and an integer divided by zero is any number.
    eager = run_eager(model, "cpu")
    if subject.device != "cpu" and not eager.error:
        eager = run_eager(model, subject.device)
    elif subject.device != "cpu" and "ZeroDivision" in str(eager.error):
        return Verdict()
    announce("an expected error" if eager.error else "the subject")
    ours = run_compiled(model, subject.device, subject.backend, subject.options, subject.codegen)

    @functools.cache
    def inductor(codegen):
        announce("plain Inductor")
        return run_compiled(model, subject.device, "inductor", {}, codegen)

    announce("the oracle")
    excused = False
    for fault, is_shared_by in _faults(model, ours, eager, subject.device):
        if not ask_inductor or not any(is_shared_by(inductor(codegen)) for codegen in sorted({subject.codegen, True})):
            return Verdict(fault, ours.fused_ops)
        excused = True
    return Verdict(None, ours.fused_ops, excused)
