"""Runs the text of an emitted CUTLASS source with PyTorch, by the rules of CUTLASS's visitors.

nvcc accepts a swapped child, a wrong edge or stride, and an integer that passes through float; only the result shows
them. So this reads the aliases, the nested initialiser and the example arguments as C++ would, and computes it.
"""

import math
import re

import torch
import torch.nn.functional as F

from epifuse import _core

TYPES = {
    "bool": torch.bool,
    "float": torch.float32,
    "double": torch.float64,
    **dict.fromkeys(["u8", "uint8_t"], torch.uint8),
    **dict.fromkeys(["i8", "int8_t"], torch.int8),
    **dict.fromkeys(["i16", "int16_t"], torch.int16),
    "i32": torch.int32,
    "i64": torch.int64,
    **dict.fromkeys(["e4m3", "cutlass::float_e4m3_t"], torch.float8_e4m3fn),
    **dict.fromkeys(["e5m2", "cutlass::float_e5m2_t"], torch.float8_e5m2),
    **dict.fromkeys(["f16", "cutlass::half_t"], torch.float16),
    **dict.fromkeys(["bf16", "cutlass::bfloat16_t"], torch.bfloat16),
}
# The strides along M and N that each type fixes.
STRIDES = {
    "RowMajor": (None, 1),
    "ColumnMajor": (1, None),
    "RowVector": (0, 1),
    "ColumnVector": (1, 0),
    "Scalar": (0, 0),
    "AnyStrides": (None, None),
}
REDUCTIONS = {"cutlass::plus": torch.sum, "Maximum": torch.amax, "Minimum": torch.amin, "LogAddExp": torch.logsumexp}
IDENTITIES = {"cutlass::plus": 0, "Maximum": -math.inf, "Minimum": math.inf, "LogAddExp": -math.inf}
NATIVE = {
    "cutlass::plus": torch.add,
    "cutlass::minus": torch.sub,
    "cutlass::multiplies": torch.mul,
    "cutlass::epilogue::thread::Identity": lambda x: x,
}


def convert(name, x):
    dtype = TYPES[name]
    if dtype.is_floating_point and dtype.itemsize == 1:
        x = x.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    elif x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        x = x.double().nan_to_num(0).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return x.to(dtype)


def or_zero(function):
    return lambda x, y: function(x, y) if y.is_floating_point() else function(x, y + (y == 0)) * (y != 0)


SAME_NAMES = """add sub mul divide pow maximum minimum neg abs sign floor ceil round trunc sqrt rsqrt reciprocal exp
    expm1 log log2 log1p sin cos erf tanh sigmoid silu gelu softplus mish where""".split()
FUNCTIONS = {name: getattr(torch, name, None) or getattr(F, name) for name in SAME_NAMES} | {
    "floor_divide": or_zero(torch.floor_divide),
    "remainder": or_zero(torch.remainder),
    "exp2": torch.exp2,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "is_nan": torch.isnan,
    "is_infinite": torch.isinf,
    "is_finite": torch.isfinite,
    "invert": torch.bitwise_not,
    "convert": convert,
    "widen": lambda x: x.float(),
    "kInfinity": math.inf,
    "kNaN": math.nan,
}


def split(text):
    """At the commas that no bracket encloses."""
    parts, depth = [""], 0
    for c in text:
        depth += (c in "<({") - (c in ">)}")
        if c == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += c
    return [part.strip() for part in parts if part.strip()]


def template(text):
    name, _, rest = text.partition("<")
    return name.removeprefix("fusion::Sm90"), split(rest[:-1])


def initialiser(text):
    return [initialiser(part) for part in split(text[1:-1])] if text.startswith("{") else text


class Kernel:
    def __init__(self, source, tensors):
        """`tensors` are by field."""
        example = source[source.rindex("_arguments args = {") :]
        self.fields = dict(re.findall(r"\.(\w+) = (\{.*\}|[^,]+),", example))
        self.sizes = [int(self.fields[size]) for size in ("m", "n", "batch")]
        self.tensors = tensors
        self.text = re.sub(r"//.*", "", source[source.index("using Arguments = ") :])
        self.aliases = {name: " ".join(type.split()) for name, type in re.findall(r"using (\w+) = ([^;]*);", self.text)}
        self.scratch = {}

    def run(self):
        m, n, batch = self.sizes
        k = int(self.fields["k"])
        a = self.view("a", self.aliases["ElementA"], self.layout("A"), [m, k, batch])
        b = self.view("b", self.aliases["ElementB"], self.layout("B"), [k, n, batch], order=(1, 0, 2))
        self.accum = torch.einsum("mkl,knl->mnl", a.double(), b.double()).to(TYPES[self.aliases["ElementAccumulator"]])
        self.c, d = split(re.search(r"\{fusion_arguments\(args, scratch\),(.*?)\},\s*hardware", self.text, re.S)[1])[
            ::2
        ]

        arguments = re.search(r"fusion_arguments\(const .*? return (\{.*?\});\n\}", self.text, re.S)[1]
        result = self.visit("Root", initialiser(arguments))
        assert result.dtype == TYPES[self.aliases["ElementD"].replace("void", "float")]
        if d != "nullptr":
            self.access(d, self.layout("D")).copy_(result)
        for name, body in re.findall(r"__global__ void (\w+)\(.*?\{\n(.*?)\n\}", self.text, re.S):
            assert f"{name}<<<" in self.text
            self.finish(body)

    def layout(self, matrix):
        return self.aliases[f"Layout{matrix}"].removeprefix("cutlass::layout::")

    def view(self, field, element, stride_type, sizes=None, order=(0, 1, 2)):
        base, strides = initialiser(self.fields[field])
        sizes, strides = sizes or self.sizes, [int(strides[axis]) for axis in order]
        for fixed, stride, size in zip(STRIDES[stride_type], strides, sizes, strict=False):
            assert fixed in (None, stride) or size == 1, f"{field} is not {stride_type}"
        tensor = self.tensors[field if field in self.tensors else field.rpartition("_")[0]]
        tensor = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
        assert tensor.dtype == TYPES[element]
        return tensor.as_strided(sizes, strides, tensor.storage_offset() + int(base.partition("+")[2] or 0))

    def access(self, pointer, stride_type):
        element, field = re.fullmatch(r"pointer<(.*)>\(args\.(\w+)\)", pointer).groups()
        return self.view(field, element, stride_type)

    def evaluate(self, text, values=None):
        text = re.sub(r"args\.(\w+)", lambda field: self.fields[field[1]], text)
        text = re.sub(r"(\w+) \? (\w+) : (\w+)", r"where(\1, \2, \3)", text)
        text = re.sub(r"convert<(\w+)>\(", r"convert('\1', ", re.sub(r"(?<=\d)f\b", "", text))
        scope = {"i32": int, "i64": int, "inf": math.inf, "nan": math.nan, "true": True, "false": False}
        return eval(text, FUNCTIONS | scope | (values or {}))

    def visit(self, alias, arguments, *inputs):
        if self.aliases[alias] in self.aliases:
            return self.visit(self.aliases[alias], arguments)
        kind, parameters = template(self.aliases[alias])
        if kind == "EVT":
            assert not inputs
            children = [self.visit(*child) for child in zip(parameters[1:], arguments[:-1], strict=True)]
            return self.visit(parameters[0], arguments[-1], *children)
        if kind == "TopologicalVisitor":
            assert len(arguments) > 2, "CUTLASS cannot compile fewer nodes"
            values = []
            for edges, node, own in zip(template(parameters[1])[1], parameters[2:], arguments, strict=True):
                last = self.visit(node, own, *(values[int(edge)] for edge in template(edges)[1]))
                values.append(last.to(TYPES[parameters[0]]))
            return last
        return getattr(self, f"visit_{kind}")(parameters, arguments, *inputs)

    def visit_AccFetch(self, parameters, arguments):
        return self.accum

    def visit_SrcFetch(self, parameters, arguments):
        return self.access(self.c, self.layout("C"))

    def visit_AuxLoad(self, parameters, arguments):
        return self.access(arguments[0], parameters[3])

    def visit_RowBroadcast(self, parameters, arguments):
        return self.access(arguments[0], "RowVector")

    def visit_ColBroadcast(self, parameters, arguments):
        return self.access(arguments[0], "ColumnVector")

    def visit_ScalarBroadcast(self, parameters, arguments):
        if len(arguments) > 1:
            return self.access(arguments[1][0], "Scalar")
        return torch.tensor(self.evaluate(arguments[0][0]), dtype=TYPES[parameters[0]]).expand(self.sizes)

    def visit_AuxStore(self, parameters, arguments, x):
        self.access(arguments[0], parameters[4]).copy_(convert(parameters[2], x))
        return x

    def visit_Compute(self, parameters, arguments, *inputs):
        functor, result, operand, _ = parameters
        inputs = [x.to(TYPES[operand]) for x in inputs]
        if functor in NATIVE:
            return convert(result, NATIVE[functor](*inputs))
        declared, body = re.search(rf"struct {functor} .*? apply\((.*?)\) \{{ return (.*?);", self.text, re.S).groups()
        names = [parameter.split() for parameter in split(declared)]
        return self.evaluate(body, {name: x.to(TYPES[type]) for (type, name), x in zip(names, inputs, strict=True)}).to(
            TYPES[result]
        )

    def visit_RowReduction(self, parameters, arguments, x):
        return self.reduce(0, "RowVector", parameters[0], arguments, x)

    def visit_ColReduction(self, parameters, arguments, x):
        return self.reduce(1, "ColumnVector", parameters[0], arguments, x)

    def reduce(self, dim, stride_type, functor, arguments, x):
        target, identity, strides = arguments
        assert self.evaluate(identity) == IDENTITIES[functor]
        if target.startswith("scratch"):
            assert strides[2] in ("0", ["args.n", "args.m"][dim])
            self.scratch[target] = REDUCTIONS[functor](x.float(), [dim, 2] if strides[2] == "0" else dim, keepdim=True)
        else:
            output = self.view(target.split(".")[1], "float", stride_type)
            write(output, REDUCTIONS[functor](x.float(), [dim] if output.stride(2) else [dim, 2], keepdim=True))
        return x

    def finish(self, body):
        values = {}
        for type, name, text in re.findall(r"const (\w+) (v\d+) = (.*);", body):
            if vector := re.search(r"scratch \+ \d+ \* vector_floats\(args\)", text):
                value = self.scratch[vector[0]]
                if folded := re.match(r"fold<(.*?)>", text):
                    value = REDUCTIONS[folded[1]](value, 0, keepdim=True)
            elif read := re.search(r"element<(.*?)>\(args\.(\w+)", text):
                value = self.view(read[2], read[1], "AnyStrides")
            else:
                value = torch.as_tensor(self.evaluate(text, values))
            values[name] = value.to(TYPES[type])
        element, field, name = re.search(r"element<(\S*?)>\(args\.(\w+).* = static_cast.*\((\w+)\);", body).groups()
        write(self.view(field, element, "AnyStrides"), convert(element, values[name]))


def write(output, value):
    """Once to each element, where strides of 0 repeat them."""
    once = tuple(slice(None if stride else 1) for stride in output.stride())
    output[once].copy_(value.expand(output.shape)[once])


def source_of(fused, *args, **kwargs):
    return fused._program.emit(args, kwargs, _core.Target.cutlass, "").decode()


def call(fused, a, b, /, out=None, **inputs):
    """As `fused(a, b, ...)` would with backend="cutlass"."""
    kwargs = inputs | ({"out": out} if out else {})
    types = fused._program.outputs((a, b), kwargs)
    outputs = {
        f"out_{name}": torch.full(shape, 3).to(getattr(torch, dtype)) if given is None else given
        for (name, dtype, shape), given in zip(types, out or [None] * len(types), strict=True)
    }
    # A visitor reads each element before any writes it, and here whole tensors move at once.
    reads = {f"in_{name}": copy_of(x) if out else x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    Kernel(source_of(fused, a, b, **kwargs), {"a": a, "b": b} | reads | outputs).run()
    return tuple(outputs.values())


def copy_of(x):
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
