"""Seeded random programs, as acceptance cases. Each is one that the language promises to accept.

    python tests/acceptance/run.py --cases tests/python [--device cuda --jobs 16] [--only seed_17]
    python tests/twin/run.py --cases tests/python
    PYTHONPATH=tests/acceptance python tests/python/random_cases.py 17    # shows one

The seeds run from EPIFUSE_RANDOM_SEED (0), and there are EPIFUSE_RANDOM_COUNT (600) of them.
"""

import itertools
import math
import os
import random
import sys
from dataclasses import dataclass, field, replace

import torch

from spec import Call, Operand, Program, Type, bf16, boolean, e4m3, e5m2, f16, f32, i8, i32, i64, u8

ROWS = [1, 2, 7, 16, 33, 64, 65, 72, 130, 200, 264]
COLUMNS = [1, 3, 8, 24, 40, 64, 72, 96, 127, 128, 144, 192, 200, 256, 264, 328, 330, 384, 520]
DEPTHS = [0, 1, 8, 19, 32, 48, 64, 64, 72, 72, 136, 272]
BATCHES = [((), ())] * 10 + [((3,), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (3,))]
OPERAND_TYPES = [(f16, f16)] * 3 + [(bf16, bf16)] * 4 + [(f32, f32), (i8, i8), (e4m3, e4m3), (e5m2, e4m3)]
MOST_ELEMENTS, MOST_OUTPUTS, MOST_INPUTS, MOST_RANK, WIDEST_GROUP = 60_000, 6, 24, 6, 256
LARGEST = 2**22  # below this, whole numbers and their quarters are exact in float32, and no integer wraps


@dataclass(frozen=True)
class Value:
    """`kind` is f32 for every float, `bound` limits its size, and a `whole` value is exact in any implementation.

    Only whole values go through steps and comparisons, where the least error could give another result.
    """

    text: str
    kind: Type
    bound: float
    whole: bool
    cast: Type | None = None


@dataclass(frozen=True)
class Dim:
    """A dim that has been `merged` is not cut again, since the cut might cross its parts."""

    size: int
    is_column: bool = False
    merged: bool = False


@dataclass
class Family:
    """Values of one shape whose elements come from the same places in the product, so that any of them may meet."""

    dims: list[Dim]
    values: list[Value] = field(default_factory=list)
    reduced: bool = False

    @property
    def shape(self):
        return [dim.size for dim in self.dims]


def largest(*bounds):
    return max(bounds)


def total(*bounds):
    return sum(bounds) + 1


def product(*bounds):
    return math.prod(bounds)


def at_most(limit):
    return lambda *bounds: limit


def rules(templates, operands, result, bound=total):
    """Letters give the kinds. f: any float; w: a whole float; i: an integer; n: w or i; b: a bool; x: f or i.

    A result of kind w is whole if its operands are, and one of kind p also has the type that they promote to.
    """
    return [(template, operands, result, bound) for template in templates.split("; ")]


POINTWISE = [
    *rules("{0} + {1}; {0} - {1}; {1} - {0}; add({0}, {1})", "xx", "p") * 4,
    # The reference's error bound is of first order, so two inexact factors must not both be near zero.
    *rules("{0} * {1}; {1}.mul({0})", "xn", "p", product) * 3,
    *rules("{0} * (abs({1}) + 1)", "xx", "p", lambda x, y: x * (y + 1)) * 2,
    *rules("maximum({0}, {1}); minimum({1}, {0}); {0}.clamp(min={1})", "ff", "w", largest),
    *rules("-{0}; abs({0}); relu({0}); {0}.relu(); {0} + 1; 1 - {0}; {0}.clamp(-5, 7)", "x", "p"),
    *rules("{0}.square()", "x", "p", lambda x: x * x),
    *rules("{0} * {0}", "n", "p", lambda x: x * x),
    *rules("{0} ** 2", "f", "f", lambda x: x * x),
    *rules("multiply_add({0}, {1}, {2})", "fwf", "w", lambda x, y, z: x * y + z),
    *rules("{0} * 0.125; {0} / 3; 0.3 * {0}; {0} / 16", "x", "f"),
    *rules("{0} / (abs({1}) + 1); {0} * rsqrt(abs({1}) + 1.5)", "xx", "f"),
    *rules('gelu({0}); F.gelu({0}, approximate="tanh"); silu({0}); mish({0}); softplus({0})', "f", "f") * 2,
    *rules("elu({0}); leaky_relu({0}, 0.2); hardswish({0}); sqrt(abs({0}) + 0.5); log1p(abs({0}))", "f", "f"),
    *rules("sigmoid({0}); tanh({0}); erf({0}); hardsigmoid({0}); reciprocal(abs({0}) + 1)", "f", "f", at_most(1)),
    *rules("sin({0}.clamp(-99, 99)); cos({0}.clamp(-99, 99)); relu6({0}); hardtanh({0})", "f", "f", at_most(6)),
    *rules("exp({0}.clamp(max=3)); exp2(-abs({0})); expm1({0}.clamp(max=3)); log(abs({0}) + 1)", "f", "f", at_most(21)),
    *rules("(abs({0}) + 1) ** 0.7; log2(abs({0}) + 0.5)", "f", "f"),
    *rules("floor({0} * 0.25); ceil({0} * 0.25); round({0} * 0.25); trunc({0} * 0.25)", "w", "w"),
    *rules("sign({0}); {0} // 3; {0} % -3; {0} // -4", "n", "p", lambda x: x + 3),
    *rules("{0} // (abs({1}) + 1); {0} % (abs({1}) + 1)", "nn", "p"),
    *rules("({0} * 0.75).to(torch.int32)", "w", "i"),
    *rules("{0} & 6; ~{0}; {0} ^ 1", "i", "p", lambda x: x + 6),
    *rules("{0} > {1}; {0} <= {1}; {0} == {1}; {0} != {1}", "nn", "b") * 3,
    *rules("{0} & {1}; {0} | {1}; {0} ^ ~{1}", "bb", "b") * 4,
    *rules("where({0}, {1}, {2}); torch.where({0}, {2}, {1})", "bff", "w", largest) * 8,
    *rules("{0}.masked_fill({1}, -1); where({1}, {0}, 0.0); {0} * {1}", "fb", "w", largest) * 2,
]

FEEDBACK = [
    ("{x} * rsqrt({x}.square().mean(-1, keepdim=True) + 1e-2)", at_most(16)),
    ("{x} - {x}.mean(-1, keepdim=True)", lambda x: 2 * x),
    ("{x} / ({x}.abs().amax(-1, keepdim=True) + 1)", at_most(1)),
    ("{x} - {x}.logsumexp(-1, keepdim=True)", lambda x: 2 * x + 6),
    ("exp({x} - {x}.amax(-1, True)) / exp({x} - {x}.amax(-1, True)).sum(-1, True)", at_most(1)),
]


def fits(value, letter):
    is_float, is_integer = value.kind == f32, value.kind in (i32, i64)
    return {
        "f": is_float,
        "w": is_float and value.whole,
        "i": is_integer,
        "n": (is_float and value.whole) or is_integer,
        "b": value.kind == boolean,
        "x": is_float or is_integer,
    }[letter]


def promoted(values):
    return next(kind for kind in (f32, i64, i32) if any(value.kind == kind for value in values))


class Writer:
    """Writes one program. It moves from family to family, by views and column groups, and returns values on the way."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.inputs, self.outputs, self.options = [], {}, [], {}
        self.met_columns = 1  # how many of the product's columns one result may need at once
        self.has_parts = self.has_groups = self.has_joined = False
        self.a, self.b, self.family = self.choose_product()

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    # Operands

    def laid_out(self, kind, shape, **details):
        """Packed, or with its dims in another order, gaps between its rows, or an offset."""
        order = list(range(len(shape)))
        if self.chance(0.3):
            self.random.shuffle(order)
        strides, stride = [0] * len(shape), 2 if self.chance(0.04) else 1
        for dim in reversed(order):
            strides[dim] = stride
            stride *= max(shape[dim], 1) + (self.pick(1, 8, 16) if self.chance(0.12) else 0)
        offset = self.pick(1, 3, 16) if self.chance(0.12) else 0
        return Operand(kind.dtype, tuple(shape), strides=tuple(strides), offset=offset, **details)

    def choose_product(self):
        a_kind, b_kind = self.pick(*OPERAND_TYPES)
        a_batch, b_batch = self.pick(*BATCHES)
        batch = torch.broadcast_shapes(a_batch, b_batch)
        n, k = self.pick(*COLUMNS), self.pick(*DEPTHS)
        m = self.pick(*(m for m in ROWS if math.prod(batch) * m * n <= MOST_ELEMENTS))
        rows = [] if m == 1 and not a_batch and self.chance(0.3) else [m]
        whole = a_kind.dtype.itemsize == 1 or self.chance(0.5)
        a = self.laid_out(a_kind, [*a_batch, *rows, k], data="ints" if whole else "normal")
        b = self.laid_out(b_kind, [*b_batch, n, k], **({} if whole else {"data": "normal", "scale": (k + 1) ** -0.5}))
        b = replace(b, shape=(*b_batch, k, n), strides=(*b.strides[:-2], b.strides[-1], b.strides[-2]))

        if self.chance(0.3):
            self.options["out_dtype"] = self.pick(f32, f32, f16, bf16).dtype
        if whole and a_kind in (f32, e4m3, e5m2) and self.chance(0.4):
            self.options["tf32" if a_kind == f32 else "fast_accum"] = True
        self.default = Type(self.options.get("out_dtype", a.dtype if a.dtype.itemsize > 1 else torch.bfloat16))
        accum = Value("accum", i32 if a_kind == i8 else f32, 9 * k + 1 if whole else 30, whole)
        return a, b, Family([*map(Dim, [*batch, *rows]), Dim(n, is_column=True)], [accum])

    def new_input(self, operand):
        name = f"in{len(self.inputs)}"
        self.inputs[name] = operand
        return name

    def viewed_input(self, kind, shape, data):
        """The text of an input of this shape, which the program may reach through a view."""
        view = self.pick("", "", "", "", "transpose", "flat", "slice") if shape else ""
        if view == "transpose" and len(shape) > 1:
            return self.new_input(self.laid_out(kind, [*shape[:-2], shape[-1], shape[-2]], data=data)) + ".mT"
        if view == "flat":
            return self.new_input(self.laid_out(kind, [math.prod(shape)], data=data)) + f".reshape({shape})"
        if view == "slice":
            width, cut = self.pick((2 * shape[-1], "1::2"), (shape[-1] + 8, "8:"), (shape[-1] + 3, ":-3"))
            return self.new_input(self.laid_out(kind, [*shape[:-1], width], data=data)) + f"[..., {cut}]"
        return self.new_input(self.laid_out(kind, shape, data=data))

    def side_value(self, family, letter):
        """A value from outside the product that broadcasts to the family's shape: an input, or positions."""
        if letter in "inx" and family.dims and self.chance(0.15):
            dim = self.random.randrange(len(family.dims))
            size = f"{family.values[0].text}.shape[{dim}]"
            text = f"arange({size})[:{', None' * (len(family.dims) - 1 - dim)}]"
            return Value(text, i64, family.shape[dim], True)
        shape = [size if self.chance(0.55) else 1 for size in family.shape] if self.chance(0.7) else family.shape
        while shape[:1] == [1] and self.chance(0.7):
            shape = shape[1:]
        if letter == "b":
            return Value(self.viewed_input(boolean, shape, "ints"), boolean, 1, True)
        if shape and (letter == "i" or (letter in "nx" and self.chance(0.15))):
            kind = self.pick(i32, i64)
            return Value(self.viewed_input(kind, shape, "ints"), kind, 3, True)
        whole = letter in "wn" or self.chance(0.6)
        text = self.viewed_input(self.pick(f16, bf16, bf16, f32, e4m3), shape, "ints" if whole else "normal")
        return Value(text, f32, 3 if whole else 7, whole)

    # Statements

    def assign(self, text, value):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return replace(value, text=name)

    def member(self, family, letter):
        """Mostly the latest that fits, so that little of the program is dead."""
        members = [value for value in family.values if fits(value, letter)]
        return members and (members[-1] if self.chance(0.7) else self.pick(*members))

    def operand(self, family, letter):
        member = self.member(family, letter)
        if member and self.chance(0.45):
            return self.pick(*(value for value in family.values if fits(value, letter)))
        return self.side_value(family, letter) if len(self.inputs) < MOST_INPUTS else member

    def pointwise(self, family):
        template, letters, result, bound = self.pick(*POINTWISE)
        first = self.member(family, letters[0])
        operands = first and [first, *(self.operand(family, letter) for letter in letters[1:])]
        if not operands or not all(operands) or bound(*(value.bound for value in operands)) > LARGEST:
            return
        kind = promoted(operands) if result == "p" else {"i": i32, "b": boolean}.get(result, f32)
        whole = result != "f" and all(value.whole for value in operands)
        size = 1 if kind == boolean else bound(*(value.bound for value in operands))
        text = template.format(*(value.text for value in operands))
        family.values.append(self.assign(text, Value("", kind, size, whole)))

    def scale_by_number(self, family):
        if (x := self.member(family, "x")) and len(self.inputs) < MOST_INPUTS:
            number = self.new_input(self.pick(0.5, -0.3, 1.0, 1 / 7))
            text = self.pick("{0} * {1}", "{0} * (1 - {1}) / 2", "{0} + {1}").format(x.text, number)
            family.values.append(self.assign(text, Value("", f32, x.bound + 1, False)))

    def cast(self, family):
        x = self.member(family, "x")
        if x and x.bound < 50_000:
            kind = self.pick(f32, f16, bf16, bf16, e4m3, e5m2)
            value = Value("", f32, 1.25 * x.bound, x.whole, kind)
            family.values.append(self.assign(f"{x.text}.to({kind.dtype})", value))

    def compute(self, family, most):
        for _ in range(self.random.randint(0, most)):
            self.pick(*[self.pointwise] * 10, self.scale_by_number, self.cast)(family)

    # Views

    def move(self, template, dims):
        """Makes the next family from the same view of the latest values."""
        values = self.family.values[-self.pick(1, 1, 2) :]
        self.family = Family(dims, [self.assign(template.format(value.text), value) for value in values])

    def permute(self):
        dims = self.family.dims
        order = self.random.sample(range(len(dims)), len(dims))
        if len(dims) > 1 and self.chance(0.4):
            self.move(self.pick("{}.mT", "{}.transpose(-1, -2).contiguous()"), [*dims[:-2], dims[-1], dims[-2]])
        else:
            self.move(f"{{}}.permute({order})", [dims[at] for at in order])

    def unflatten(self, at=None):
        dims = self.family.dims
        at = self.random.randrange(len(dims)) if at is None else at
        inner = [size for size in range(2, dims[at].size) if dims[at].size % size == 0]
        if inner and not dims[at].merged and len(dims) < MOST_RANK:
            size = self.pick(*inner, *inner[-3:])
            split = [*dims[:at], replace(dims[at], size=dims[at].size // size), replace(dims[at], size=size)]
            split += dims[at + 1 :]
            self.move(self.pick(f"{{}}.unflatten({at}, (-1, {size}))", f"{{}}.reshape({Family(split).shape})"), split)

    def split_heads(self):
        self.unflatten(len(self.family.dims) - 1)

    def flatten(self):
        dims = self.family.dims
        if len(dims) > 1:
            at = self.random.randrange(len(dims) - 1)
            merged = Dim(dims[at].size * dims[at + 1].size, merged=True)
            self.move(f"{{}}.flatten({at}, {at + 1})", [*dims[:at], merged, *dims[at + 2 :]])

    def change_unit_dims(self):
        dims = self.family.dims
        at = self.random.randrange(len(dims))
        if dims[at].size == 1 and len(dims) > 1:
            self.move(f"{{}}.squeeze({at})", [*dims[:at], *dims[at + 1 :]])
        elif len(dims) < MOST_RANK:
            self.move(self.pick(f"{{}}.unsqueeze({at})", f"{{}}[{':, ' * at}None]"), [*dims[:at], Dim(1), *dims[at:]])

    # Column groups

    def last_columns(self):
        """The size of the last dim, if it is a plain run of the product's columns, and else 0."""
        last = self.family.dims[-1]
        return last.size if last.is_column and not last.merged else 0

    def may_cut_into(self, parts):
        size = self.last_columns()
        return size and size % parts == 0 and not self.has_parts and self.met_columns * parts <= WIDEST_GROUP

    def cut(self, x, parts, interleaved):
        names = [f"v{len(self.lines)}_{part}" for part in range(parts)]
        slices = ", ".join(f"{x.text}[..., {part}::{parts}]" for part in range(parts))
        by_stride = self.pick(slices, f"{x.text}.unflatten(-1, (-1, {parts})).unbind(-1)")
        by_run = self.pick(f"{x.text}.chunk({parts}, -1)", f"{x.text}.split({x.text}.shape[-1] // {parts}, dim=-1)")
        self.lines.append(f"{', '.join(names)} = {by_stride if interleaved else by_run}")
        self.met_columns *= parts
        self.has_parts = True
        return [replace(x, text=name) for name in names]

    def gate(self):
        parts = self.pick(2, 2, 2, 3, 4)
        if self.may_cut_into(parts) and (x := self.member(self.family, "x")):
            *outer, last = self.family.dims
            values = self.cut(x, parts, interleaved=self.chance(0.5))
            self.family = Family([*outer, replace(last, size=last.size // parts)], values)
            mixed = Value("", f32, x.bound + 1, False)
            values.append(self.assign(f"sigmoid({values[0].text} * 0.25) * {values[-1].text}", mixed))

    @staticmethod
    def joined(texts, interleaved):
        listed = ", ".join(texts)
        return f"stack([{listed}], dim=-1).flatten(-2)" if interleaved else f"cat([{listed}], dim=-1)"

    def rotate(self):
        """As RoPE does: each element meets its partner, and the shape stays."""
        if self.may_cut_into(2) and (x := self.member(self.family, "f")):
            interleaved = self.chance(0.5)
            first, second = self.cut(x, 2, interleaved)
            turned = self.joined([f"-{second.text}", f"{first.text} + 1"], interleaved)
            value = Value("", f32, 2 * x.bound + 1, x.whole and x.bound < LARGEST / 4)
            self.family.values.append(self.assign(f"{x.text} + {turned}", value))
            self.family.dims[-1] = replace(self.family.dims[-1], merged=True)

    def join(self):
        if self.last_columns() and not self.has_joined and (x := self.member(self.family, "f")):
            parts = [x, self.member(self.family, "f")]
            texts = [f"{part.text} + 1" if part.cast else part.text for part in parts]
            value = Value("", f32, max(part.bound for part in parts) + 1, all(part.whole for part in parts))
            *outer, last = self.family.dims
            joined = self.assign(self.joined(texts, interleaved=self.chance(0.5)), value)
            self.family = Family([*outer, Dim(2 * last.size, merged=True)], [joined])
            self.has_joined = True

    def split_unequally(self):
        """As Q, K and V do: each range has an epilogue of its own."""
        size = self.last_columns()
        if size < 3 or self.has_parts or self.has_groups:
            return
        unit = self.pick(*(unit for unit in (1, 8, 32, 64) if 2 * unit < size))
        ends = [0, *sorted(self.random.sample(range(unit, size, unit), self.pick(1, 2))), size]
        x, outer = self.family.values[-1], self.family.dims[:-1]
        for start, end in itertools.pairwise(ends):
            part = self.assign(f"{x.text}[..., {start}:{end}]", x)
            self.family = Family([*outer, Dim(end - start, is_column=True)], [part])
            self.compute(self.family, 2)
            if end < size and self.chance(0.8):
                self.give(self.family)
        self.has_parts = True

    def feed_back(self):
        size, x = self.family.dims[-1].size, self.member(self.family, "f")
        if x and size > 1 and size * self.met_columns <= WIDEST_GROUP:
            template, bound = self.pick(*FEEDBACK)
            self.family.values.append(self.assign(template.format(x=x.text), Value("", f32, bound(x.bound), False)))
            self.met_columns *= size
            self.has_groups = True

    # Outputs

    def reduction(self, x, dims, keep):
        count = math.prod(self.family.shape[dim] for dim in dims)
        name = self.pick(*["sum", "sum"], *["amax", "amin"] * fits(x, "x"), *["mean", "logsumexp"] * fits(x, "f"))
        bound = {"sum": x.bound * count, "logsumexp": x.bound + 12}.get(name, x.bound)
        kind = i64 if name == "sum" and x.kind != f32 else x.kind
        whole = x.whole and name not in ("mean", "logsumexp") and (kind != f32 or bound < LARGEST)
        return self.assign(f"{x.text}.{name}({dims}, keepdim={keep})", Value("", kind, bound, whole))

    def reduce(self):
        rank, keep = len(self.family.dims), self.chance(0.3)
        dims = [rank - 1] if self.chance(0.3) else self.random.sample(range(rank), self.random.randint(1, rank))
        left = [Dim(1) if at in dims else dim for at, dim in enumerate(self.family.dims) if keep or at not in dims]
        sources = [self.pick(*self.family.values) for _ in range(self.pick(0, 0, 1))] + self.family.values[-1:]
        results = Family(left, [self.reduction(x, dims, keep) for x in sources], reduced=True)
        if all(value.bound < LARGEST for value in results.values):
            self.compute(results, 2)
        self.give(results)

    def give(self, family):
        """Returns the family's latest value: in a fresh tensor, in one of the caller's, or added to one in place."""
        if len(self.outputs) == MOST_OUTPUTS:
            return
        x = family.values[-1]
        text, out = x.text, None
        kind = x.cast or (x.kind if x.kind != f32 or family.reduced else self.default)
        if fits(x, "n") and self.chance(0.06):
            text, kind = self.pick((f"{text}.clamp(-128, 127).to(int8)", i8), (f"{text}.clamp(0, 255).to(uint8)", u8))
        elif x.kind == f32 and self.chance(0.12):
            kind = self.pick(f16, bf16, f32)
            out = self.laid_out(kind, family.shape)
            if not family.reduced and self.chance(0.5):
                out = self.new_input(out)
                text = f"{out} + {text}"
        self.outputs.append((text, kind, out))

    def program(self, name):
        views = [self.permute, self.unflatten, self.flatten, self.change_unit_dims, self.split_heads, self.split_heads]
        groups = [self.gate, self.gate, self.rotate, self.join, self.split_unequally, self.feed_back, self.feed_back]
        self.compute(self.family, 4)
        for _ in range(self.pick(0, 1, 2, 3, 4, 5, 6)):
            if self.chance(0.3):
                self.pick(self.reduce, lambda: self.give(self.family))()
            self.pick(*views, *groups)()
            self.compute(self.family, 3)
        if self.chance(0.4):
            self.reduce()
        if not self.outputs or self.chance(0.85):
            self.give(self.family)

        texts, types, out = zip(*self.outputs, strict=True)
        call = Call(self.a, self.b, out=out if any(out) else (), **self.inputs)
        return Program(name, "\n".join([*self.lines, f"return {', '.join(texts)}"]), call, types, self.options)


def random_program(seed):
    return Writer(seed).program(f"seed_{seed}")


FIRST_SEED = int(os.environ.get("EPIFUSE_RANDOM_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("EPIFUSE_RANDOM_COUNT", "600")))
CASES = [random_program(seed) for seed in SEEDS]

if __name__ == "__main__":
    case = random_program(int(sys.argv[1]))
    print(case.source, case.options, case.types, *vars(case.calls).items(), sep="\n")
