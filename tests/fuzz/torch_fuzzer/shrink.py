"""Cuts a failing model down to the lines that its fault needs."""

import re
import time
from dataclasses import replace

from .model import names_in, target_of
from .oracle import judge
from .runs import run_eager


def _smaller(model):
    """Models with one thing less, those that are likely to lose most first."""
    values = list(filter(None, map(target_of, model.lines)))
    for name in model.results if len(model.results) > 1 else ():
        yield replace(model, results=(name,))
    if any(x.grad for x in model.inputs):
        yield replace(model, inputs=tuple(replace(x, grad=False) for x in model.inputs))
    if model.options or model.dynamic:
        yield replace(model, options=(), dynamic=None)
    for m in model.sizes if len(model.sizes) > 1 else ():
        yield replace(model, sizes=(m,))
    for name in model.results if len(model.results) > 2 else ():
        yield replace(model, results=tuple(other for other in model.results if other != name))
    for index, line in reversed(list(enumerate(model.lines))):
        before, after, target = model.lines[:index], model.lines[index + 1 :], target_of(line)
        if target is None:
            yield replace(model, lines=before + after)
            continue
        for operand in dict.fromkeys(name for name in names_in(line)[1:] if name in values):
            lines = tuple(re.sub(rf"\b{target}\b", operand, later) for later in after)
            results = dict.fromkeys(operand if name == target else name for name in model.results)
            yield replace(model, lines=before + lines, results=tuple(results))


def shrink(model, fault, subject, seconds):
    """A smaller model with the same kind of fault, and that fault."""
    deadline, found, raises = time.monotonic() + seconds, [(model, fault)], bool(run_eager(model, "cpu").error)
    candidates = _smaller(model)
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        candidate = candidate.pruned()
        if bool(run_eager(candidate, "cpu").error) == raises:
            smaller = judge(candidate, subject, ask_inductor=False).fault
            if smaller and smaller.kind == fault.kind:
                found.append((candidate, smaller))
                candidates = _smaller(candidate)
    # The steps may have led to a fault of Inductor's own.
    return found[-1] if len(found) == 1 or judge(found[-1][0], subject).fault else found[0]


def script(model, subject):
    """Source to paste, which leaves both lists of results, and both of inputs, to look at."""
    options = subject.options | dict.fromkeys(model.options, True)
    return f"""{model.source()}
compiled = torch.compile(model, backend="{subject.backend}", options={options}, dynamic={model.dynamic})
for m in {list(model.sizes)}:
    ours, eager = compiled(*(xs := inputs(m, "{subject.device}"))), model(*(eager_xs := inputs(m, "{subject.device}")))
"""
