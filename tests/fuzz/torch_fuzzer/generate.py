"""Makes the model of a seed. Each line is run as it is drawn, so that its types and shapes are PyTorch's own."""

import dataclasses
import random

from . import templates
from .model import PRELUDE, Input, Model, names_in, target_of
from .runs import run_eager

FLOATS = ["bfloat16", "float16", "float32"]
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]

# The data of a product's two operands. But for `normal`, float32 holds their sums exactly, in any order.
_DRAW = "torch.randint({}, {}, {{shape}}, {{rng}})".format
DATA = {
    "coarse": (_DRAW(-3, 4), _DRAW(-2, 3) + ".div(4)"),
    "fine": (_DRAW(-16, 17) + ".div(8)", _DRAW(-16, 17) + ".div(32)"),
    "large": (_DRAW(-200, 201), _DRAW(-120, 121)),
    "equal": ("torch.full({shape}, {level})", "torch.ones({shape})"),
    "normal": ("torch.randn({shape}, {rng})", "torch.randn({shape}, {rng}).div(6)"),
}
_MOST_ELEMENTS = 80_000


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


class Builder:
    """A model so far, with its values at each call. A shape is a list of sizes as source, such as ["2 * m", "64"]."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.dtype = draw.choices(FLOATS, [4, 3, 4])[0]
        self.data = draw.choices(list(DATA), [3, 5, 3, 1.2, 2])[0]
        self.grad = draw.random() < 0.3
        self.sizes = [draw.choice([1, 3, 8, 8, 16, 16, 17, 24, 24, 40, 136])]
        if draw.random() < 0.14:
            self.sizes = draw.choice([[130, 20, 200], [72, 9], [20, 131], [128, 48]])
        self.is_loss_head = seed % 16 == 15
        if self.is_loss_head:
            self.grad, self.dtype = True, draw.choice(["bfloat16", "float16"])
        self.inputs, self.lines, self.spoiled = [], [], {}
        self.calls = [{"m": m} for m in self.sizes]
        for names in self.calls:
            exec(PRELUDE, names)

    def tensor(self, name):
        return self.calls[0][name]

    def values(self):
        return list(filter(None, map(target_of, self.lines)))

    def shape(self, name):
        """Raises ValueError if a size is not linear in `m`."""
        shape = []
        for sizes in zip(*(names[name].shape for names in self.calls), strict=True):
            slope = (sizes[-1] - sizes[0]) // (self.sizes[-1] - self.sizes[0] or 1)
            (rest,) = {size - slope * m for size, m in zip(sizes, self.sizes, strict=True)}
            shape.append(f"{slope} * m + {rest}".removeprefix("1 * ").removesuffix(" + 0") if slope else str(rest))
        return shape

    def input(self, data, shape, dtype, grad=True, spoiled=None):
        """`spoiled` is data for which PyTorch raises an error. A finished model may be given it instead."""
        name = f"x{len(self.inputs)}"
        level = self.random.choice([3.0, 100.0, 2000.0] + [2.0**22] * 3 * (dtype != "float16"))
        fields = {"shape": f"[{', '.join(shape)}]", "rng": f"generator=rng({self.random.randrange(100)})"}
        source = data.format(level=level, **fields) + f".to({dtype})"
        # A loss head's NaNs reach the gradients that PyTorch's do, but not the same elements of them.
        if dtype in FLOATS and shape and self.random.random() < 0.03 and not self.is_loss_head:
            special = self.random.choice(["torch.inf", "-torch.inf", "torch.nan"])
            source += f".put(torch.tensor([-1]), torch.tensor([{special}], dtype={dtype}))"
        for names in self.calls:
            names[name] = eval(source, names)
        grad = grad and self.grad and dtype in FLOATS and self.random.random() < 0.7
        self.inputs.append(Input(name, source, grad, tuple(d for d, size in enumerate(shape) if "m" in size)))
        self.spoiled[name] = spoiled and spoiled.format(**fields) + f".to({dtype})"
        return name

    def extend(self, families, value):
        """Adds the lines of one template that applies to the value, and gives the name of its result."""
        for _ in range(20):
            (family,) = self.random.choices([lines for _, lines in families], [weight for weight, _ in families])
            inputs, lines = list(self.inputs), list(self.lines)
            try:
                return self._apply(self.random.choice(family), Fields(self, value))
            except (RuntimeError, IndexError, TypeError, ValueError):
                self.inputs, self.lines = inputs, lines
        return value

    def _apply(self, template, fields):
        *statements, last = template.split("; ")
        for statement in statements:
            self._run(statement.format_map(fields))
        last = last.format_map(fields)
        if not last.isidentifier():
            self._run(f"{fields['e']} = {last}")
        return last if last.isidentifier() else fields["e"]

    def _run(self, line):
        for names in self.calls:
            exec(line, names)
            if target_of(line) and not 0 < names[target_of(line)].numel() <= _MOST_ELEMENTS:
                raise ValueError("too large, or empty")
        self.lines.append(line)


class Fields(dict):
    """The fields of one template."""

    CHOICES = {  # noqa: RUF012
        "activation": ["F.gelu", "F.silu", "torch.sigmoid"],
        "cap": [6, 50.0, 3000, 30000],
        "compare": ["<", "<=", ">", ">=", "==", "!="],
        "dim": [-1, -1, 0, -2],
        "divisor": [3, 7, 7, 49, 0.1, 4, 41.0],
        "eps": [0, 1e-6, 1e-6, 0.5],
        "exponent": [2, 3, 0.5, -1],
        "factor": [1, 2, 0.5, -1, 0.3],
        "filler": [0, -1.5, 0.1, "-torch.inf"],
        "float_type": FLOATS,
        "fp8_type": ["float8_e4m3fn", "float8_e5m2"],
        "group": [2, 4, 8, 16, 32],
        "integer_type": ["uint8", *INTEGERS],
        "nearly_one": [1, 1, 1.00005, 1.001, 0.98],
        "number": [2, -3, 0.5, 0.1, 0.37, 1.7, 300, 1000, 1e-3],
        "reduction": ['"none"', '"mean"', '"sum"'],
        "sharp": [1, 3, 0.37],
        "smoothing": [0.0, 0.1],
        "loss_scale": [2.0**-12, 64.0, 2.0**12, 2.0**16, 2.0**22],
        "tiny": [1e-3, 1e-5, 1e-7],
        "top_k": [1, 2, 3, 8],
        "whole": [2, 3, 7],
    }

    def __init__(self, builder, value):
        super().__init__(v=value)
        self.builder, self.random, self.input = builder, builder.random, builder.input
        self.dtype = name_of(builder.tensor(value).dtype) if value else builder.dtype
        self.left_data, self.right_data = DATA[builder.data]
        self.n = str(self.random.choice([1, 8, 16, 32, 32, 37, 64, 64, 96, 128, 256, 264, 320]))

    def __missing__(self, field):
        kind = field.rstrip("23")
        if len(kind) == 1:
            self[field] = f"v{max([int(name[1:]) + 1 for name in self.builder.values()], default=0)}"
        else:
            self[field] = self.random.choice(self.CHOICES[kind]) if kind in self.CHOICES else getattr(self, kind)()
        return self[field]

    @property
    def shape(self):
        return self.builder.shape(self["v"])

    def type(self):
        return self.dtype

    def size(self):
        return self.random.choice([f"{x.name}.shape[{d}]" for x in self.builder.inputs for d in x.dynamic_dims])

    # Operands of products

    def _right(self, *shape, dtype=None):
        return self.input(self.right_data, shape, dtype or self.dtype)

    def kn(self):
        return self._right(self.shape[-1], self.n)

    def wide(self):
        """Too wide for a tile to hold a row."""
        self.n = self.random.choice(["264", "320"])
        return self.kn()

    def nk(self):
        return self._right(self.n, self.shape[-1])

    def bkn(self):
        return self._right(self.shape[-3], self.shape[-1], self.n)

    def doubled_kn(self):
        return self._right(f"2 * ({self.shape[-1]})", self.n)

    def down(self, dtype=None):
        return self._right(self.shape[-1], "8", dtype=dtype)

    def up(self, dtype=None):
        return self._right("8", self.n, dtype=dtype)

    def deep(self):
        return self._right(self.n, "32")

    def row_n(self):
        return self.bias()

    def patch(self):
        return self._right(self.n, "3", "4")

    def cache(self):
        *leading, rows, _ = self.shape
        return self._side([*leading, f"{rows} + 5", self.n], self.dtype, grad=False)

    def places(self):
        return self.input(f"torch.arange({self.shape[-2]}).flip(0).add(3)", self.shape[-2:-1], "int64")

    def wide_down(self):
        return self.down("float32")

    def wide_up(self):
        return self.up("float32")

    def left(self):
        return self.input(self.left_data, self.shape, self.dtype)

    def wide_left(self):
        return self.input(DATA["normal"][0], self.shape, "float32")

    def paired(self):
        (units,) = (x.source for x in self.builder.inputs if x.name == self["v"])
        return self.input(f"F.normalize({units} + torch.randn({{shape}}, {{rng}}) / 10)", self.shape, self.dtype)

    def bias(self):
        return self._side([self.n], self.dtype)

    def addend(self):
        return self._side(self._broadcast([*self.shape[:-1], self.n]), self.dtype)

    def chosen(self):
        return self.input(_DRAW(self.random.choice([0, 0, 2]), 4), ["m", str(self["top_k"])], "int64")

    def any_slots(self):
        return self.input(_DRAW(0, f"m * {self['top_k']}"), [f"m * {self['top_k']}"], "int64")

    def experts(self):
        return self._right("4", self.shape[-1], self.shape[-1])

    def experts_bias(self):
        return self._side(["4", self.shape[-1]], self.dtype)

    def int8_rows(self):  # cuBLAS wants more than 16 rows, and multiples of 8 elsewhere
        return self.input(_DRAW(-128, 128), ["m + 16", "32"], "int8")

    def int8_columns(self):
        return self.input(_DRAW(-128, 128), [self.random.choice(["32", "272"]), "32"], "int8")

    def fp8_rows(self):
        return self.input(DATA["coarse"][0], ["m", "32"], "float8_e4m3fn")

    def fp8_columns(self):
        return self.input(DATA["coarse"][1], [self.random.choice(["32", "272"]), "32"], "float8_e4m3fn")

    def scale(self):
        return self.input(f"torch.tensor({self.random.choice([0.5, 0.37, 3000.0])})", [], "float32", grad=False)

    # Narrow weights, [N, K], in which a group is 8 along K

    def _stored_weight(self, data, per_element, dtype, *trailing):
        return self.input(data, [self.n, f"({self.shape[-1]}) // {per_element}", *trailing], dtype)

    def int8_codes(self):
        return self._stored_weight(_DRAW(-128, 128), 1, "int8")

    def fp8_codes(self):
        return self._stored_weight(DATA["fine"][0], 1, "float8_e4m3fn")

    def bytes(self):
        return self._stored_weight(_DRAW(0, 256), 2, "uint8")

    def words(self):
        return self._stored_weight(_DRAW(-(2**31), 2**31), 8, "int32")

    def shifts(self):
        return f"torch.arange(0, 32, 4, dtype=int32, device={self['v']}.device)"

    def zeros(self):
        return self._stored_weight(_DRAW(-3, 4), 8, "int8", "1")

    def scales(self, dtype=None):
        return self._stored_weight(self.right_data, 8, dtype or self.dtype, "1")

    def wide_scales(self):
        return self.scales("float32")

    def feature_scales(self):
        return self._right(self.n, "1")

    def table(self):
        return self._right("16")

    # Operands of other work

    def _broadcast(self, shape):
        return self.random.choice([shape, shape, shape[-1:], shape[-1:], [*shape[:-1], "1"][: len(shape)], []])

    def _side(self, shape, dtype, grad=True):
        if dtype in FLOATS:
            data = DATA[self.random.choice(["coarse", "fine", "normal"])][0]
        else:
            data = _DRAW(*{"bool": (0, 2), "uint8": (0, 256), "int8": (-128, 128)}.get(dtype, (-3000, 3000)))
        return self.input(data, shape, dtype.replace("bool", "torch.bool"), grad)

    def _earlier(self, is_wanted):
        """Half the time, a value that the model already has, with the shape of `v`."""
        tensor = self.builder.tensor
        like = [x for x in self.builder.values() if x != self["v"] and tensor(x).shape == tensor(self["v"]).shape]
        wanted = [x for x in like if is_wanted(name_of(tensor(x).dtype))]
        return wanted and self.random.random() < 0.5 and self.random.choice(wanted)

    def other(self):
        return self._earlier(self.dtype.__eq__) or self._side(self._broadcast(self.shape), self.dtype)

    def twin(self):
        return self._earlier(self.dtype.__eq__) or self._side(self.shape, self.dtype)

    def mixed(self):
        dtype = self.random.choice([*FLOATS, *FLOATS, *INTEGERS, "bool"])
        return self._earlier(FLOATS.__contains__) or self._side(self._broadcast(self.shape), dtype)

    def part(self):
        return self._side(self.shape, self.random.choice([self.dtype, self.dtype, "float32", *FLOATS, "int32"]))

    def integers(self):
        return self._side(self._broadcast(self.shape), self.random.choice(["uint8", "int8", *INTEGERS]))

    def mask(self):
        return self._earlier("bool".__eq__) or self._side(self._broadcast(self.shape), "bool")

    def row(self):
        return self._side(self.shape[-1:], self.dtype)

    def scalar(self):
        return self.input(DATA["normal"][0], [], self.random.choice([*FLOATS, "float32"]))

    def near(self):
        """A 0-d float32 that equals some elements of `v` only once it is rounded to their type."""
        element = self.builder.tensor(self["v"]).flatten()[0].float().nan_to_num().item()
        return self.input(f"torch.tensor({element * 1.0001:.8g})", [], "float32")

    def nonzero(self):
        return self.input(_DRAW(1, 50), self._broadcast(self.shape), self.dtype)

    def divisors(self):
        return self.input(_DRAW(1, 9), self.shape[-1:], self.dtype, spoiled=_DRAW(0, 2))

    def labels(self):
        *leading, classes = self.shape
        wrong = f"torch.full({{shape}}, {self.random.choice([classes, -2])})"
        rows = " * ".join(f"({size})" if "+" in size else size for size in leading)
        return self.input(_DRAW(0, classes), [rows or "1"], "int64", spoiled=wrong)

    def rows(self):
        return self.input(f"torch.arange(0, {self.shape[0]}, 2)[:2]", [], "int64")

    def any_rows(self):
        return self.input(_DRAW(0, self.shape[0]), self.shape[:1], "int64")

    def every_row(self):
        return self.input(f"torch.arange({self.shape[0]})", self.shape[:1], "int64")

    def buffer(self):
        return self._side(self.shape, self.dtype, grad=False)

    def operand(self):
        return self.random.choice([x.name for x in self.builder.inputs[:2] if not x.grad])


def _first_product(builder):
    draw, route = builder.random, builder.random.random()
    if route < 0.06:
        return builder.extend(templates.QUANTIZED_PRODUCTS, None)
    if route < 0.08:
        builder.grad = True
        rows = "m" if len(builder.sizes) > 1 else draw.choice(["24", "264"])
        units = builder.input("F.normalize(torch.randn({shape}, {rng}))", [rows, "64"], builder.dtype)
        return builder.extend(templates.CONTRASTIVE, units)
    if route > 0.94:  # PyTorch compiles grouped matmuls only in bfloat16
        return builder.extend(templates.EXPERTS, builder.input(DATA[builder.data][0], ["m", "32"], "bfloat16"))
    shape = [*draw.choice([[], [], [], ["2"]]), "m", draw.choice(["16", "32", "32", "64", "24", "7"])]
    if route > 0.9:
        return builder.extend(templates.DECODED_PRODUCTS, builder.input(DATA[builder.data][0], shape, builder.dtype))
    if 0.3 < route < 0.42:
        return builder.extend(templates.LAYERS, builder.input(DATA[builder.data][0], shape, builder.dtype))
    if 0.42 < route < 0.435:  # norms are moved only in bfloat16 inference
        builder.grad, builder.dtype = False, "bfloat16"
        return builder.extend(templates.WIDE_LAYER_NORMS, builder.input(DATA[builder.data][0], shape, builder.dtype))
    if 0.435 < route < 0.5:
        return builder.extend(templates.JOINED_PRODUCTS, builder.input(DATA[builder.data][0], shape, builder.dtype))
    if draw.random() < 0.1:  # a transposed operand
        stored = builder.input(DATA[builder.data][0], [*shape[:-2], shape[-1], shape[-2]], builder.dtype)
        return builder.extend(templates.PRODUCTS, builder.extend([(1, ["{v}.mT"])], stored))
    return builder.extend(templates.PRODUCTS, builder.input(DATA[builder.data][0], shape, builder.dtype))


def _families_for(builder, value):
    dtype, route = name_of(builder.tensor(value).dtype), builder.random.random()
    if dtype.startswith("float8"):
        return templates.OF_FP8
    if len(builder.sizes) > 1 and route < 0.4:
        return templates.SIZES
    if dtype in FLOATS:
        return templates.PRODUCTS if route > 0.93 else templates.OF_FLOATS
    return templates.OF_MASKS if dtype == "bool" else templates.OF_INTEGERS


def generate(seed):
    builder = Builder(seed)
    draw, value = builder.random, _first_product(builder)
    logits = value if builder.is_loss_head and seed % 5 == 0 else None  # returned unused, as by transformers
    if builder.is_loss_head:
        value = builder.extend(templates.LOSSES, builder.extend(templates.LOGITS, value))
    for _ in range(0 if builder.is_loss_head else draw.choice([1, 2, 2, 3, 3, 4, 6])):
        if draw.random() < 0.25 or builder.tensor(value).dim() == 0:
            value = draw.choice(builder.values() or [value])
        value = builder.extend(_families_for(builder, value), value)
    read = {name for line in builder.lines if target_of(line) for name in names_in(line)[1:]}
    results = [name for name in builder.values() if name not in read or draw.random() < 0.15 or name == logits]
    dynamic = True if len(builder.sizes) > 1 and draw.random() < 0.1 else None
    options = ("emulate_precision_casts",) if draw.random() < 0.06 else ()
    parts = builder.inputs, builder.lines, results, builder.sizes
    model = Model(*map(tuple, parts), dynamic, options, logits).pruned()
    if any(x.grad for x in model.inputs) and run_eager(model, "cpu").error:  # a write to what autograd has saved
        model = dataclasses.replace(model, inputs=tuple(dataclasses.replace(x, grad=False) for x in model.inputs))
    if draw.random() < 0.15:
        inputs = (dataclasses.replace(x, source=builder.spoiled[x.name] or x.source) for x in model.inputs)
        model = dataclasses.replace(model, inputs=tuple(inputs))
    return model
