"""A program as a flat list of steps: read from text, and printed as text. Nothing here runs the text."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from epifuse._errors import Error, OperandError

# fmt: off
BINARY_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}
"""By the names of their special methods."""
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.MatMult: "@", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.UAdd: "+", ast.USub: "-", ast.Invert: "~",
}
# fmt: on
CONSTANTS = ("pi", "e", "tau", "inf", "nan")


@dataclass(eq=False)
class Variable:
    """A parameter, or a step's result."""

    name: str


@dataclass(frozen=True)
class Symbol:
    """A function, a module or a type, by its dotted name."""

    path: str


@dataclass(frozen=True)
class Attribute:
    owner: Any
    name: str


@dataclass(frozen=True)
class Starred:
    value: Any


@dataclass(eq=False)
class Step:
    """Its arguments are constants, the four classes above, and tuples, lists and slices of them.

    `name` is the operator, the method, or the function's dotted name; an operator with no name copies its operand.
    An "unpack" has the targets as its results.
    """

    form: Literal["operator", "update", "index", "unpack", "method", "call"]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tuple[Variable | Starred, ...] = ()
    line: int = 0

    @property
    def function(self) -> str:
        """The name without its module."""
        return self.name.rpartition(".")[2]

    def __str__(self) -> str:
        target, first = ", ".join(map(spell, self.results)), spell(self.args[0]) if self.args else ""
        if self.args and isinstance(self.args[0], int | float):  # as in (-2) ** x
            first = f"({first})"
        if self.form == "unpack":
            return f"{target}, = {first}"
        if self.form == "update":
            return f"{target} = {first}; {target} {self.name}= {spell(self.args[1])}"
        if self.form == "index":
            index = self.args[1]
            return f"{target} = {first}[{spell(index)[1:-1] if type(index) is tuple and index else spell(index)}]"
        if self.form == "operator":
            operation = f"{first} {self.name} {spell(self.args[1])}" if self.args[1:] else self.name + first
            return f"{target} = {operation}"
        callee, args = (f"{first}.{self.name}", self.args[1:]) if self.form == "method" else (self.name, self.args)
        listed = [*map(spell, args), *(f"{key}={spell(value)}" for key, value in self.kwargs.items())]
        return f"{target} = {callee}({', '.join(listed)})"


def spell(argument: Any) -> str:
    match argument:
        case Variable(name) | Symbol(name):
            return name
        case Attribute(owner, name):
            return f"({spell(owner)}).{name}" if isinstance(owner, int | float) else f"{spell(owner)}.{name}"
        case Starred(value):
            return f"*{spell(value)}"
        case tuple():
            return f"({', '.join(map(spell, argument))}{',' if len(argument) == 1 else ''})"
        case list():
            return f"[{', '.join(map(spell, argument))}]"
        case slice(start=start, stop=stop, step=step):
            return ":".join("" if part is None else spell(part) for part in (start, stop, step)).removesuffix(
                ":" * (step is None)
            )
        case float() if not math.isfinite(argument):
            return f'float("{argument}")'
    return "..." if argument is ... else ascii(argument)


def variables_in(argument: Any, ignoring: Sequence[str] = ()) -> Iterator[Variable]:
    """`ignoring` names attributes whose owners do not count."""
    match argument:
        case Variable():
            yield argument
        case Attribute(inner, name) if name not in ignoring:
            yield from variables_in(inner, ignoring)
        case Starred(inner):
            yield from variables_in(inner, ignoring)
        case slice(start=start, stop=stop, step=step):
            yield from variables_in((start, stop, step), ignoring)
        case tuple() | list():
            for item in argument:
                yield from variables_in(item, ignoring)


@dataclass(frozen=True, eq=False)
class Steps:
    """A program as one call sees it. `parameters` are those given, in the call's order.

    With `accum`, the first two are the product's operands, and the first step multiplies them.
    """

    name: str
    takes_accum: bool
    parameters: tuple[Variable, ...]
    steps: tuple[Step, ...]
    result: Any
    last_line: int

    def text(self) -> str:
        """Takes all its arguments by position. Each step keeps its line, so that errors do too."""
        parameters, steps = list(map(spell, self.parameters)), self.steps
        if self.takes_accum:
            parameters[:2], steps = ["accum"], steps[1:]
        text, line = f"def {self.name}({', '.join(parameters)}):", 1
        for number, statement in [
            *((step.line, step) for step in steps),
            (self.last_line, f"return {spell(self.result)}"),
        ]:
            number = max(number, 2)
            text += ("\n" * (number - line) + "    " if number > line else "; ") + str(statement)
            line = max(line, number)
        return text


@functools.lru_cache(maxsize=1024)
def read(text: str, positional: int, keywords: tuple[str, ...]) -> Steps:
    """The steps of a text that the core has accepted, for a call with those arguments."""
    text = text.removeprefix("\ufeff")
    for header in ("", "if True:\n"):  # the second serves an indented paste
        try:
            tree = ast.increment_lineno(ast.parse(header + text), -header.count("\n"))
        except (SyntaxError, RecursionError) as error:
            failure = error
        else:
            body = tree.body[0].body if header and isinstance(tree.body[0], ast.If) else tree.body
            return _Reader().program(body, positional, keywords)
    raise Error(f"this program has no form in PyTorch, because Python cannot parse it: {failure}")


class _Reader:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._names: dict[str, Any] = {}
        self._imports: dict[str, str] = {}
        self._taken: set[str] = set()
        self._line = 1

    def program(self, body: list[ast.stmt], positional: int, keywords: tuple[str, ...]) -> Steps:
        function = next(node for node in body if isinstance(node, ast.FunctionDef))
        for node in [*body, *function.body]:
            self._import(node)
        formals = function.args
        leading = [formal.arg for formal in (*formals.posonlyargs, *formals.args)]
        trailing = [formal.arg for formal in formals.kwonlyargs]
        defaults = dict(zip(reversed(leading), reversed(formals.defaults), strict=False))
        defaults |= {name: value for name, value in zip(trailing, formals.kw_defaults, strict=True) if value}
        declared = [name for name in leading + trailing if name != "accum"]
        takes_accum = "accum" in leading + trailing
        self._taken = set(declared)

        operands = (Variable("a"), Variable("b")) if takes_accum else ()
        given = {name: Variable(name) for name in (*declared[: positional - len(operands)], *keywords)}
        missing = [name for name in declared if name not in given and name not in defaults]
        if missing or len(operands) + len(given) != positional + len(keywords) or set(given) - set(declared):
            signature = ", ".join(["a", "b", "/"] * takes_accum + declared)
            problem = f"is missing {missing[0]!r}" if missing else "does not take these arguments"
            raise OperandError(f"{function.name}({signature}) {problem}")
        inputs: dict[str, Any] = dict(given)
        if takes_accum:
            inputs["accum"] = Variable("accum")
            self._steps.append(Step("operator", "@", operands, results=(inputs["accum"],)))
        for node in body:
            if node is function:
                inputs |= {name: self._value(defaults[name]) for name in declared if name not in given}
            else:
                self._statement(node)
        self._names |= inputs
        for node in function.body:
            self._line = node.lineno
            if isinstance(node, ast.Return) and node.value:
                result = self._value(node.value)
                parameters = (*operands, *given.values())
                return Steps(function.name, takes_accum, parameters, tuple(self._steps), result, node.lineno)
            self._statement(node)
        raise Error(f"{function.name} returns nothing")

    def _import(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Import):
            self._imports |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            module = f"{node.module}." if node.module in ("math", "torch", "torch.nn", "epifuse") else ""
            self._imports |= {alias.asname or alias.name: module + alias.name for alias in node.names}

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, value=ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._add("update", _OPERATORS[type(op)], self._value(target), self._value(value)))

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
            return
        assert isinstance(target, ast.Tuple | ast.List)
        written_out = type(value) in (tuple, list) and not any(isinstance(item, Starred) for item in value)
        if not written_out or any(isinstance(part, ast.Starred) for part in target.elts):
            parts = [self._variable() for _ in target.elts]
            results = [
                Starred(x) if isinstance(at, ast.Starred) else x for x, at in zip(parts, target.elts, strict=True)
            ]
            self._steps.append(Step("unpack", "", (value,), results=tuple(results), line=self._line))
            value = parts
        for part, item in zip(target.elts, value, strict=False):
            self._assign(part.value if isinstance(part, ast.Starred) else part, item)

    def _variable(self) -> Variable:
        name = f"v{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return Variable(name)

    def _add(self, form: Any, name: str, /, *args: Any, **kwargs: Any) -> Variable:
        result = self._variable()
        self._steps.append(Step(form, name, args, kwargs, (result,), self._line))
        return result

    def _value(self, root: ast.expr) -> Any:
        """It does not recurse, because a chain of operators may be thousands long."""
        order: list[ast.AST] = []
        pending: list[ast.AST] = [root]
        while pending:
            order.append(pending.pop())
            pending += [node for node in ast.iter_child_nodes(order[-1]) if isinstance(node, ast.expr | ast.keyword)]
        values: dict[ast.AST | None, Any] = {None: None}
        for node in reversed(order):
            values[node] = self._node(node, values)
        return values[root]

    def _node(self, node: ast.AST, values: dict[ast.AST | None, Any]) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self._names[name] if name in self._names else _symbol(self._imports.get(name, name))
            case ast.Attribute(owner, name):
                if not isinstance(module := values[owner], Symbol):
                    return Attribute(module, name)
                return module if name in ("default", "Tensor", "Scalar") else _symbol(f"{module.path}.{name}")
            case ast.Tuple(items):
                return tuple(values[item] for item in items)
            case ast.List(items):
                return [values[item] for item in items]
            case ast.Slice(start, stop, step):
                return slice(values[start], values[stop], values[step])
            case ast.Starred(inner):
                return Starred(values[inner])
            case ast.keyword(_, inner):
                return values[inner]
            case ast.UnaryOp(unary, operand):
                return self._add("operator", _OPERATORS[type(unary)], values[operand])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._add("operator", _OPERATORS[type(op)], values[left], values[right])
            case ast.Subscript(owner, index):
                return self._add("index", "[]", values[owner], values[index])
            case ast.Call(function, arguments, named):
                args, kwargs = [values[x] for x in arguments], {str(x.arg): values[x] for x in named}
                if isinstance(callee := values[function], Attribute):
                    return self._add("method", callee.name, callee.owner, *args, **kwargs)
                if isinstance(callee, Symbol):
                    return self._add("call", callee.path, *args, **kwargs)
        raise Error(f"line {self._line}: {ast.unparse(node)} has no form in PyTorch: call the function by its name")


def _symbol(path: str) -> Symbol | float:
    name = path.rpartition(".")[2]
    return float(getattr(math, name)) if name in CONSTANTS else Symbol(path)
