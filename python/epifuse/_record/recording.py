"""The steps and inputs of one run of a function."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NoReturn

from epifuse._errors import Error
from epifuse._program import Layout, Program, checked, output_layouts
from epifuse._record.places import Place, moved
from epifuse._record.reader import Reader, Source
from epifuse._steps import Attribute, Step, Steps, Symbol, Variable, variables_in

MOST_STEPS = 4096  # the core's limit on operations
MOST_WORK = 100_000  # lines of Python run
_WORK_OF_TRACING = 5  # what a step counts as, each time that the core traces it to learn a shape
_RESERVED = frozenset("accum out torch math F float int bool abs round pow len tuple max min".split())
_ONE_BY_ONE = Layout("float32", (1, 1))


class Globals(dict[str, Any]):
    """The base of the globals that recorded code runs with, by which its frames are told."""


class NeedsIdentity(BaseException):
    """The function may ask whether two objects are one, and must be recorded with that in mind."""


class Recording:
    def __init__(self, reader: Reader, start: Place, is_changing: Callable[[Source], bool], has_identity: bool) -> None:
        self.reader = reader
        self.has_identity = has_identity
        """Whether one object has one stand-in, which each call must then check. Few functions need it."""
        self.peers: dict[object, list[tuple[Source, Any]]] = collections.defaultdict(list)
        """With `has_identity`, the objects of each kind that have been met, and their stand-ins."""
        self.origins: dict[int, tuple[Any, Source]] = {}
        """By its id, what the function got for a scalar of another type than Python's, and that scalar."""
        self.unfollowed: dict[CodeType, str] = {}
        """Methods that must not run on their real globals, and the names of their classes."""
        self.refusal: BaseException | None = None
        """The first, which stands even if the function catches it."""
        self.is_changing = is_changing
        """Whether a number from outside has had another value before, and so should be an input."""
        self.inputs: dict[Variable, Source] = {}
        self.tensors: list[Source] = []
        self.operands: tuple[Variable, ...] = ()
        """With `accum`, the two that it is the product of."""
        self.assumptions: set[int] = set()
        """The lines of text that fail where a size is not as the function found it."""
        self.stand_ins: dict[object, Any] = {}
        self.copies: list[tuple[str, Callable[[], bool]]] = []
        """What the function was given a copy of, and a test that the copy is unchanged."""
        self.start = self.end = start
        """Where the function is defined, and where it returned."""
        self._steps: list[Step] = []
        self._places = [start]
        self._taken = set(_RESERVED)
        self._named: set[Variable] = set()
        self._counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        self._makers: dict[Variable, Step] = {}
        self._work = 0

    def close(self) -> None:
        """Its stand-ins refer back to it, so the call's tensors would otherwise wait for the garbage collector."""
        vars(self.reader).clear()
        vars(self).clear()

    def here(self) -> Place:
        """The innermost line of recorded code that is the user's own, and not PyTorch's."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if isinstance(frame.f_globals, Globals) and not frame.f_globals["__name__"].startswith("torch."):
                return Place(frame.f_code, frame.f_lineno, frame.f_lasti)
            frame = frame.f_back
        return self.end

    def refuse(self, reason: str, remedy: str = "") -> NoReturn:
        self._fail(self.here().error(reason, remedy))

    def _fail(self, error: Error) -> NoReturn:
        self.refusal = self.refusal or error
        raise error from None

    def need_identity(self) -> None:
        if not self.has_identity:
            self.refusal = NeedsIdentity()
            raise self.refusal

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MOST_WORK:
            self.refuse(f"the function expands beyond the limit of {MOST_WORK:,} lines run", "Shorten its loops.")

    def name(self, variable: Variable, wish: str, again: bool = False) -> None:
        """Gives it that name, or one like it. Unless `again`, a variable keeps the first name that it gets."""
        if variable.name in (wish, "accum") or (variable in self._named and not again):
            return
        name = wish = wish if wish.isascii() and wish.isidentifier() else "value"
        while name in self._taken:
            name = f"{wish}_" if name == wish else f"{name}{len(self._taken)}"
        variable.name = name
        self._taken.add(name)
        self._named.add(variable)

    def variable(self, stem: str = "v") -> Variable:
        """Names reach the kernel's source, so those of results must not depend on how the arguments were passed."""
        variable = Variable("")
        self.name(variable, f"{stem}{next(self._counters[stem])}")
        self._named.remove(variable)
        return variable

    def multiply(self, a: Variable, b: Variable) -> Variable:
        """The first step of a function of `accum`, which has no line in the text."""
        self.operands = (a, b)
        self._steps.append(Step("operator", "@", (a, b), results=(accum := Variable("accum"),)))
        return accum

    def add(self, step: Step, is_assumption: bool = False) -> None:
        if len(self._steps) == MOST_STEPS:
            self.refuse(f"the function expands beyond the limit of {MOST_STEPS} operations", "Shorten its loops.")
        self._steps.append(step)
        self._makers |= dict.fromkeys(variables_in(step.results), step)
        self._places.append(self.here())
        step.line = len(self._places)
        if is_assumption:
            self.assumptions.add(step.line)

    def places(self) -> list[Place]:
        """One for each line of the text."""
        return [*self._places, self.end]

    def steps(self, name: str, result: Any, order: list[str]) -> Steps:
        """The program. Its parameters are the inputs that it uses: first those named in `order`, in that order."""
        inputs = sorted(self._inputs_of(self._steps, result), key=lambda x: [*order, x.name].index(x.name))
        parameters = (*self.operands, *inputs)
        return Steps(name, bool(self.operands), parameters, tuple(self._steps), result, len(self._places) + 1)

    def _inputs_of(self, steps: Sequence[Step], result: Any) -> list[Variable]:
        used = set(variables_in([result, *((*step.args, *step.kwargs.values()) for step in steps)]))
        return [x for x in self.inputs if x in used and x not in self.operands]

    def _steps_behind(self, result: Any) -> list[Step]:
        found: set[Step] = set()
        pending = list(variables_in(result))
        while pending:
            if (step := self._makers.get(pending.pop())) and step not in found:
                found.add(step)
                pending += variables_in((*step.args, *step.kwargs.values()))
        return sorted(found, key=lambda step: step.line)

    def layout_of(self, shape: Any, dtype: Any = Symbol("torch.bool")) -> Layout:  # noqa: B008
        """Asks the core what these expressions for a shape and a type are worth, after the steps so far."""
        answer, last_line = Variable("out"), len(self._places) + 1
        behind = self._steps_behind((shape, dtype))
        behind.append(Step("call", "torch.zeros", (shape,), {"dtype": dtype}, (answer,), last_line))
        self.spend(_WORK_OF_TRACING * len(behind))
        # The core wants a product, and the steps may have none yet.
        operands = self.operands or (Variable("a"), Variable("b"))
        product = self._steps[0] if self.operands else Step("operator", "@", operands, results=(Variable("accum"),))
        parameters = (*operands, *self._inputs_of(behind, ()))
        values = [_layout_or_number(self.inputs[x]) if x in self.inputs else _ONE_BY_ONE for x in parameters]
        steps = Steps("f", True, parameters, (product, *behind), answer, last_line)
        text = steps.text()
        if self.tensors and (bridge := sys.modules.get("epifuse._pytorch")):
            text, values = bridge.as_autocast(steps, values, self.tensors[0].value)
        try:
            return output_layouts(Program(text, checked({})), [x.name for x in parameters], values, len(values))[0]
        except Error as error:
            self._fail(moved(error, [*self._places, self.here()]))

    def layout_of_value(self, variable: Variable) -> Layout:
        source = self.inputs.get(variable)
        if source and hasattr(source.value, "shape"):
            return Layout.of(source.value)
        return self.layout_of(Attribute(variable, "shape"), Attribute(variable, "dtype"))

    def check_copies(self) -> None:
        for what, is_unchanged in self.copies:
            if not is_unchanged():
                self.refuse_change(what)

    def refuse_change(self, what: str) -> NoReturn:
        self.refuse(
            f"the function changes {what}, which cannot be fused: its Python does not run on each call",
            "Make the change outside the fused function.",
        )


def _layout_or_number(source: Source) -> Any:
    value = example(source.value)
    return Layout.of(value) if hasattr(value, "shape") else value


def example(value: Any) -> Any:
    """A number for one of PyTorch's symbolic ones; anything else as it is."""
    bridge = sys.modules.get("epifuse._pytorch")
    return bridge.example_number(value) if bridge else value


def flattened(items: Sequence[Any]) -> list[Any]:
    """The leaves of nested tuples, lists and dicts."""
    leaves = []
    for item in items:
        if issubclass(type(item), dict):
            leaves += flattened(list(item.values()))
        else:
            leaves += flattened(item) if issubclass(type(item), tuple | list) else [item]
    return leaves
