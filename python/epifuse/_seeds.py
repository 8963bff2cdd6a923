"""The seed of a program's dropouts. The core wants one named in the text, and a call from Python draws it."""

from __future__ import annotations

import contextlib
import io
import random
import sys
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any

from epifuse._adapters import adapter_for
from epifuse._errors import OperandError

SEED = "dropout_seed"
_SEEDS = 2**62  # which leaves room to add each dropout's number


def draw_seed(arguments: Sequence[Any], torch: Any) -> Any:
    """PyTorch's generator draws it on the device, so a CUDA graph gets a new one on each replay."""
    torch = torch or sys.modules.get("torch")
    devices = [x.device for x in arguments if torch and isinstance(x, torch.Tensor) and x.ndim > 0]
    if torch and devices:
        return torch.randint(_SEEDS, (), device=devices[0])
    if any(adapter_for(type(x)).is_being_captured(x) for x in arguments):
        raise OperandError(
            "each replay of this CUDA graph would repeat one dropout mask: write dropout(x, p, seed=s), and pass for s "
            "an int64 array of one element that the graph changes"
        )
    return random.randrange(_SEEDS)


def with_seeds(text: str) -> str:
    """Gives each dropout that has none a seed of its own, from a new last parameter. Every line keeps its number."""
    if "dropout" not in text:
        return text
    ends: dict[str, list[tuple[int, int, str]]] = {"def": [], "dropout": []}
    with contextlib.suppress(tokenize.TokenError, SyntaxError, UnicodeError):  # the core then says what is wrong
        for kind, end in _open_ended_lists(text):
            ends[kind].append(end)
    if not ends["dropout"]:
        return text
    insertions = [(*end, f"seed={SEED} + {number}") for number, end in enumerate(ends["dropout"])]
    lines = io.StringIO(text).readlines()
    for line, column, comma, item in sorted([*insertions, *((*end, f"{SEED}=0") for end in ends["def"])], reverse=True):
        lines[line - 1] = lines[line - 1][:column] + comma + item + lines[line - 1][column:]
    return "".join(lines)


def _open_ended_lists(text: str) -> Iterator[tuple[str, tuple[int, int, str]]]:
    """The parameters and the dropouts' arguments that lack a seed: where each list closes, and the comma it needs."""
    words: list[str] = []
    opened: list[int] = []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.string == "(":
            opened.append(len(words))
        elif token.string == ")" and opened:
            start = opened.pop()
            before, inside = words[max(start - 2, 0) : start], f" {' '.join(words[start + 1 :])} "
            end = (*token.start, "" if words[-1] in ("(", ",") else ", ")
            if before[:1] == ["def"]:
                if f" {SEED} " not in inside:
                    yield "def", end
            elif before[-1:] == ["dropout"] and " seed = " not in inside and " training = False " not in inside:
                yield "dropout", end
            del words[start:]  # so that a list sees only its own words
        if token.type in (tokenize.NAME, tokenize.OP, tokenize.NUMBER, tokenize.STRING):
            words.append(token.string)
