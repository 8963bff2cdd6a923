"""A model as Python source, which can be run, printed and cut down."""

import dataclasses
import hashlib
import linecache
import re
from dataclasses import dataclass

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8, int16, int32, int64, uint8

rng = lambda seed: torch.Generator().manual_seed(seed)
"""


def names_in(text):
    """Inputs are x0, x1 and on, and computed values v0, v1 and on."""
    return re.findall(r"\b[xv]\d+\b", text)


def target_of(line):
    """The name that a line defines. None if it writes to a tensor."""
    return match[1] if (match := re.match(r"(v\d+) = ", line)) else None


@dataclass(frozen=True)
class Input:
    name: str
    source: str
    """An expression for a CPU tensor, in which `m` is the size that changes between calls."""
    grad: bool = False
    dynamic_dims: tuple[int, ...] = ()


@dataclass(frozen=True)
class Model:
    inputs: tuple[Input, ...]
    lines: tuple[str, ...]
    results: tuple[str, ...]
    sizes: tuple[int, ...]
    """`m`, for each call."""
    dynamic: bool | None = None
    options: tuple[str, ...] = ()
    """Inductor's options that are turned on."""
    unused: str | None = None
    """A result that is not differentiated."""

    def pruned(self):
        """Without the lines and inputs that neither a result nor a write needs."""
        needed, lines = set(self.results), []
        for line in reversed(self.lines):
            if target_of(line) is None or target_of(line) in needed:
                needed.update(names_in(line))
                lines.insert(0, line)
        return dataclasses.replace(self, lines=tuple(lines), inputs=tuple(x for x in self.inputs if x.name in needed))

    def source(self):
        names = ", ".join(x.name for x in self.inputs)
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        making = [f"{x.name} = {x.source}.to(device){'.requires_grad_()' * x.grad}" for x in self.inputs]
        if len(self.sizes) > 1:
            making += [f"torch._dynamo.maybe_mark_dynamic({x.name}, {d})" for x in self.inputs for d in x.dynamic_dims]
        indent = "\n    ".join
        functions = indent([f"def model({names}):", *body]), indent(["def inputs(m, device):", *making])
        return f"{PRELUDE}\n{functions[0]}\n\n{functions[1]}\n    return [{names}]\n"

    def load(self):
        """The functions `model` and `inputs`. They are new code each time, which Dynamo has never compiled."""
        source = self.source()
        file = f"<model {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        names = {"__name__": __name__}
        exec(compile(source, file, "exec"), names)
        return names["model"], names["inputs"]
