"""The program text of a Python function."""

from __future__ import annotations

import ast
import contextlib
import inspect
import math
import numbers
import sys
from types import FunctionType, ModuleType

from epifuse._errors import Error

LIBRARIES = ("math", "epifuse.ops", "torch.nn.functional", "torch")  # whose names the language knows


def source_of(program: object) -> tuple[str, str]:
    """The text and its file's name. Lines and columns are the file's, so that errors point into it.

    What the function takes from its surroundings, as it is now, becomes imports and constants above the `def`.
    """
    function = inspect.unwrap(program) if callable(program) else program
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
        raise Error(f"fuse takes a function made with def, or the text of one, not {program!r}")
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise Error(f"the source of {function.__name__} cannot be found: pass its text to fuse as a string") from None

    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    # Dedenting would fail on a comment or a string that starts further left.
    header = "if True:\n" if indent else "\n"
    tree = ast.parse(header + "".join(lines))
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    decorator_lines = definition.lineno - 2

    outer = _outer_names(function, definition)
    statements = "; ".join(filter(None, (_statement(name, value) for name, value in outer.items())))
    lines_above = max(first_line - 1 + decorator_lines, 1 if statements else 0)
    preamble = (indent + statements if statements else "") + "\n" * lines_above
    return preamble + "".join(lines[decorator_lines:]), function.__code__.co_filename


def _outer_names(function: FunctionType, definition: ast.FunctionDef | ast.AsyncFunctionDef) -> dict[str, object]:
    """The value of each name that the function, or one of its defaults, reads from outside."""
    code, arguments = function.__code__, definition.args
    scope = dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        scope.pop(name, None)
        with contextlib.suppress(ValueError):  # not assigned yet
            scope[name] = cell.cell_contents

    read = _names(*definition.body) - set(code.co_varnames)
    parameters = inspect.signature(function).parameters.values()
    values = [parameter.default for parameter in parameters if parameter.default is not parameter.empty]
    defaults = [*arguments.defaults, *filter(None, arguments.kw_defaults)]
    for default, value in zip(defaults, values, strict=False):
        read |= _names(default)
        if isinstance(default, ast.Name) and default.id not in code.co_names + code.co_freevars:
            scope[default.id] = value  # perhaps a local of an enclosing function, which no closure holds
    return {name: scope[name] for name in sorted(read) if name in scope}


def _names(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def _statement(name: str, value: object) -> str | None:
    """What gives `name` its value in a program, if the language has such a value."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    if literal := _literal(value):
        return f"{name} = {literal}"
    for library in filter(sys.modules.get, LIBRARIES):
        if names := [key for key, member in vars(sys.modules[library]).items() if member is value]:
            return f"from {library} import {name if name in names else names[0]} as {name}"
    return None


def _literal(value: object) -> str | None:
    if value is None or type(value) in (bool, str):
        return ascii(value)
    if isinstance(value, tuple | list):
        items = [_literal(item) for item in value]
        return f"({''.join(f'{item},' for item in items)})" if all(items) else None
    if isinstance(value, numbers.Integral):
        return repr(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    return None
