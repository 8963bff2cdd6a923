"""Whatever a fused function asks of Python gets Python's answer, on every call, or a refusal."""

import collections
import dataclasses
import enum
import random
import types
import typing

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import epifuse

A, B, SCALE = torch.ones(2, 4), torch.ones(4, 2), 2.0


def follows(function, *changes, args=(A, B)):
    fused = epifuse.fuse(function)
    for change in (lambda: None, *changes):
        change()
        assert_close(fused(*args), function(*args))


class Holder:
    shift = 1

    def __init__(self, y):
        self.y = y * SCALE

    def __neg__(self):
        return torch.relu(self.y) * SCALE + self.shift


class Derived(Holder):
    def __init__(self, y):
        super().__init__(y + 1)

    @property
    def value(self):
        return -self if type(self) is Derived and isinstance(self, Holder) else None


class Gain(typing.NamedTuple):
    by: float

    def of(self, y):
        return y * self.by * SCALE


class Mode(enum.Enum):
    ON = 1

    def of(self, y):
        return y * SCALE if self is Mode.ON else y


class Level(enum.IntEnum):
    LOW = 1

    def of(self, y):
        return y * SCALE


GAIN = Gain(3.0)


@pytest.mark.parametrize("method", [lambda y: Derived(y).value, lambda y: GAIN.of(y), lambda y: Mode.ON.of(y)])
def test_methods_read_the_present_values(method, monkeypatch):
    changes = lambda: monkeypatch.setitem(globals(), "SCALE", 3.0), lambda: monkeypatch.setattr(Holder, "shift", 5)
    follows(lambda a, b: method(a @ b), *changes)


class Scale(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, y):
        return y * self.by * SCALE


def test_module_made_from_a_tensor_and_attribute_of_a_member(monkeypatch):
    monkeypatch.setattr(side := enum.Enum("Side", "LEFT").LEFT, "gain", 1.0, raising=False)
    changes = lambda: monkeypatch.setitem(globals(), "SCALE", 3.0), lambda: setattr(side, "gain", 5.0)
    follows(lambda a, b: Scale(a[:, :1])(a @ b) * side.gain, *changes)


@dataclasses.dataclass
class Doubled:
    y: torch.Tensor
    extra: torch.Tensor = dataclasses.field(init=False, default=None)

    def __post_init__(self):
        self.y = self.y * SCALE


class Halved(collections.namedtuple("Halved", "y")):
    def __init__(self, y):
        self.half = y / 2


class Table(dict):
    def __init__(self, y):
        super().__init__(y=y + 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_result_is_constructed_once(compiled):
    def function(a, b):
        result = Doubled(y := a @ b)
        result.extra = y + 3
        return result, Table(y)

    fused = epifuse.fuse(function)
    result, table = (torch.compile(lambda a, b: fused(a, b), backend="eager", fullgraph=True) if compiled else fused)(
        A, B
    )
    assert (type(result), type(table)) == (Doubled, Table)
    assert [x[0, 0].item() for x in (result.y, result.extra, table["y"])] == [8, 7, 5]
    assert epifuse.fuse(lambda a, b: Halved(a @ b))(A, B).half[0, 0] == 2


class Twice(nn.Module):
    def forward(self, y):
        return y + 1

    def __call__(self, y):
        return super().__call__(y) * 2


def test_module_is_called_as_pytorch_calls_it():
    module = Twice()
    fused = epifuse.fuse(lambda a, b: module(a @ b))
    assert fused(A, B)[0, 0] == 10
    assert torch.compile(lambda a, b: fused(a, b), backend="eager", fullgraph=True)(A, B)[0, 0] == 10
    hook = nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.raises(epifuse.ProgramError, match="global hooks"):
        fused(A, B)


def test_identity_is_that_of_each_call():
    def function(a, b, c, d, e):
        return a @ b * (2 if c is a else 3) + (d is e) + len({a, c})

    fused, one, other = epifuse.fuse(function), types.SimpleNamespace(), types.SimpleNamespace()
    for rest in [(A + 1, one, other), (A, one, other), (A, one, one), (A + 1, one, one)]:
        assert_close(fused(A, B, *rest), function(A, B, *rest))
    compiled = torch.compile(lambda a, b, c: fused(a, b, c, 1 > 0, None), backend="eager", fullgraph=True)
    for c in (A + 1, A):
        assert_close(compiled(A, B, c), function(A, B, c, True, None))
    square = torch.ones(2, 2)
    assert epifuse.fuse(lambda accum, c, d: accum + c + (c is d))(*[square] * 4)[0, 0] == 4


def test_attributes_are_those_of_the_real_objects():
    b, config = B.clone(), types.SimpleNamespace()

    def function(a, b, s):
        flags = hasattr(s, "shape"), hasattr(a, "shape"), hasattr(config, "__len__"), hasattr(b, "gain")
        y = a @ b * getattr(b, "_scale", 1.0) * getattr(b, "gain", 1) + getattr(s, "ndim", 7) + s.is_integer()
        return y + sum(flag * 2**at for at, flag in enumerate(flags))

    follows(function, lambda: setattr(b, "_scale", 4.0), lambda: setattr(b, "gain", 3), args=(A, b, 1.0))


def test_globals_and_the_sign_of_zero(monkeypatch):
    follows(lambda a, b: a @ b * globals().get("SCALE", 1), lambda: monkeypatch.setitem(globals(), "SCALE", 0.0))
    follows(lambda a, b: a @ b / SCALE, lambda: monkeypatch.setitem(globals(), "SCALE", -0.0))


def test_read_that_failed_is_tried_again():
    queue = collections.deque()

    def function(a, b):
        try:
            return a @ b * queue[0]
        except IndexError:
            return a @ b

    follows(function, lambda: queue.append(3))


def test_library_with_a_state_is_asked_on_each_call():
    fused = epifuse.fuse(lambda a, b, n: a @ b * random.uniform(0, n) + random.Random().random())
    assert not torch.equal(fused(A, B, 0.0), fused(A, B, 0.0))


@dataclasses.dataclass(frozen=True)
class Scaled:
    y: torch.Tensor
    by: float = dataclasses.field(default_factory=lambda: SCALE)


def test_factory_of_a_field_reads_the_present_values(monkeypatch):
    follows(lambda a, b: (made := Scaled(a @ b)).y * made.by, lambda: monkeypatch.setitem(globals(), "SCALE", 3.0))


def test_classes_are_those_of_the_real_objects():
    def function(a, b, scalar, n):
        assert isinstance(scalar, np.floating) and hasattr(scalar, "shape") and type(scalar) is np.float32
        assert isinstance(a.shape[:1], torch.Size) and a.__class__ is torch.Tensor and type(b) is nn.Parameter
        assert (n > 0) is True and n.__class__ is int and Holder.__module__ == __name__
        return a @ b * scalar

    follows(function, args=(A, nn.Parameter(B), np.float32(2), 3))


def swallowing(a, b):
    try:
        return (a @ b).topk(1).values
    except Exception:
        return a @ b


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (swallowing, "'topk' is PyTorch's"),
        (lambda a, b: Level.LOW.of(a @ b), "'of' is a method of Level"),
        (lambda a, b: a @ b * eval("SCALE"), "'eval' cannot be fused"),
    ],
)
def test_what_cannot_be_followed_is_refused(function, message):
    with pytest.raises(epifuse.ProgramError, match=message):
        epifuse.fuse(function)(A, B)


def test_float64_array_is_refused_with_the_cast():
    with pytest.raises(epifuse.OperandError, match=r"float64(.|\n)*(astype|[Cc]ast)"):
        epifuse.fuse(lambda a, b: a @ b)(np.ones((2, 4)), np.ones((4, 2)))
