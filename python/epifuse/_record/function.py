"""A Python function, and the programs that it has been recorded as."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from epifuse import _fuse
from epifuse._errors import Error, OperandError
from epifuse._program import Execute, Program, without_out
from epifuse._record import classes
from epifuse._record.outside import Outside, is_library, name_arguments, stand_in
from epifuse._record.places import Place, line_of, moved
from epifuse._record.reader import Reader, Source, is_reading
from epifuse._record.recording import Globals, NeedsIdentity, Recording, flattened
from epifuse._record.values import StandIn, Tensor, Value, is_a
from epifuse._steps import Variable

_MOST_VARIANTS = 64
_MOST_MISFITS = 4096


@dataclass(eq=False)
class Variant:
    """One recording, as calls use it."""

    program: Program
    key: str
    """Its function's."""
    read: Callable[[object, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]
    """Gives the program's operands, or None if something that the function read has changed."""
    finish: Callable[[Any], Any]
    """Makes the function's result from the program's."""
    places: list[Place]
    assumptions: set[int]
    misfits: set[str] = field(default_factory=set)
    """Shapes of operands for which one of the assumptions has failed."""


class Function:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        is_static = isinstance(function, staticmethod)
        function = function.__func__ if isinstance(function, staticmethod) else function
        self.function, self.options = function, options
        self.key = repr(options)
        """With the code that a reader checks, tells which functions may share a recording."""
        body = getattr(function, "forward", function)  # a module's own signature says nothing
        try:
            if inspect.isbuiltin(body) or inspect.isclass(body):
                raise TypeError
            self.signature = inspect.signature(body)
        except (TypeError, ValueError):
            raise Error(
                f"fuse takes a Python function, method or module, or a function's text, not {function!r}"
            ) from None
        self.takes_accum = "accum" in self.signature.parameters
        self.takes_out = "out" in self.signature.parameters
        starts_with_self = next(iter(self.signature.parameters), "") == "self"
        self.is_method = inspect.isfunction(function) and not is_static and (starts_with_self or not self.takes_accum)
        """Whether it is bound in a class. With `accum`, the instance then comes before the product's operands."""
        name = getattr(function, "__name__", type(function).__name__)
        self.name = name if name.isascii() and name.isidentifier() else "fused"
        self._code = getattr(inspect.unwrap(body), "__code__", self.call.__code__)
        self._variants: list[Variant] = []
        self._programs: dict[str, Program] = {}
        self._first_values: dict[str, Any] = {}
        self._changing: set[str] = set()
        self._has_identity = False

    def call(self, execute: Execute, args: tuple[Any, ...], kwargs: dict[str, Any], gives_results: bool = True) -> Any:
        """Has `execute` do its work with the program that this call stands for."""
        variant, outputs = self.select(execute, args, kwargs)
        return variant.finish(outputs) if gives_results else outputs

    def select(self, execute: Execute, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, Any]:
        keywords: dict[str, Any] = {}
        if "out" in kwargs:
            kwargs, out = without_out(kwargs, self.takes_out)
            keywords["out"] = out
        seeded = keywords

        def run(program: Program, operands: tuple[Any, ...]) -> Any:
            nonlocal seeded  # a call draws once, however many recordings it tries, so that a recomputation agrees
            if program.seed_position < 0:
                return execute(program, operands, keywords)
            seeded = program.seeded(operands, seeded)
            return execute(program, operands, seeded)

        for variant in self._variants:
            try:
                operands = variant.read(self.function, args, kwargs)
            except Exception:  # what it read is gone
                continue
            if operands is None or (variant.misfits and _shapes(operands) in variant.misfits):
                continue
            try:
                return variant, run(variant.program, operands)
            except Error as error:
                if line_of(error) not in variant.assumptions:
                    raise moved(error, variant.places) from None
            if len(variant.misfits) == _MOST_MISFITS:
                variant.misfits.clear()
            variant.misfits.add(_shapes(operands))
        variant, operands = self._record(args, kwargs)
        try:
            return variant, run(variant.program, operands)
        except Error as error:
            raise moved(error, variant.places) from None

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, tuple[Any, ...]]:
        if sys.modules.get("torch"):
            _fuse.load_pytorch()  # which a recording asks about symbolic sizes and autocast
        try:
            variant, operands = self._run(args, kwargs, self._is_changing)
        except Exception:
            if not self._changing:
                raise
            variant, operands = self._run(
                args, kwargs, lambda source: False
            )  # Python may need those numbers as they are
        # Other threads may be walking the list, so it is replaced.
        self._variants = [variant, *self._variants[: _MOST_VARIANTS - 1]]
        self._programs = {variant.program.text: variant.program for variant in self._variants}
        return variant, operands

    def _is_changing(self, source: Source) -> bool:
        if not source.is_constant and self._first_values.setdefault(source.path, repr(source.value)) != repr(
            source.value
        ):
            self._changing.add(source.path)
        return source.path in self._changing

    def _run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_changing: Callable[[Source], bool]
    ) -> tuple[Variant, tuple[Any, ...]]:
        start = Place(self._code, self._code.co_firstlineno)
        recording = Recording(Reader(self.function, args, kwargs), start, is_changing, self._has_identity)
        with contextlib.closing(recording), contextlib.suppress(NeedsIdentity):
            return self._variant(recording)
        self._has_identity = True
        return self._run(args, kwargs, is_changing)

    def _variant(self, recording: Recording) -> tuple[Variant, tuple[Any, ...]]:
        reader = recording.reader
        try:
            function = stand_in(recording, reader.function)
            bound = self._bind(recording)
            with _watched(recording):
                result = function(*bound.args, **bound.kwargs)
        except RecursionError:
            recording.refuse("the function's calls, or the data that it reads, nest beyond Python's limit")
        if recording.refusal:
            raise recording.refusal
        recording.check_copies()

        outputs: list[Variable] = []
        if self.takes_accum and _is_only_tensors(
            result
        ):  # as for text, they come back as one flat tuple, or one tensor
            _rebuilding(recording, tuple(flattened([result])), outputs)
            rebuilding = "outputs"
        else:
            rebuilding = _rebuilding(recording, result, outputs)
            rebuilding = rebuilding.replace("outputs[0]", "outputs") if len(outputs) == 1 else rebuilding
        for index, output in enumerate(outputs):
            recording.name(output, f"out{index}")
        steps = recording.steps(self.name, tuple(outputs), list(self.signature.parameters))
        text = steps.text()
        try:
            program = self._programs.get(text) or Program(text, self.options)
        except Error as error:
            raise moved(error, recording.places()) from None
        sources = [recording.inputs[parameter] for parameter in steps.parameters]
        read, finish = reader.compile([source.slot for source in sources], rebuilding)
        variant = Variant(program, self.key, read, finish, recording.places(), recording.assumptions)
        return variant, tuple(source.value for source in sources)

    def _bind(self, recording: Recording) -> inspect.BoundArguments:
        """Stand-ins for the call's arguments, with `accum` in the place of its two operands."""
        reader = recording.reader
        reader.require(f"len({{}}) == {len(reader.args.value)}", reader.args)
        reader.require(f"len({{}}) == {len(reader.kwargs.value)}", reader.kwargs)

        def given(arguments: Source, key: int | str) -> Any:
            return stand_in(recording, reader.read("{}[{}]", arguments, reader.constant(key)), varies=True)

        args = []
        for index in range(len(reader.args.value)):
            args.append(given(reader.args, index))
            if self.takes_accum and index - self.is_method in (0, 1):  # the function never sees these two
                recording.peers.pop(Tensor, None)
        kwargs = {name: given(reader.kwargs, name) for name in reader.kwargs.value}
        product = {}
        if self.takes_accum:
            a, b = operands = args[self.is_method : self.is_method + 2] + [None, None][len(args) - self.is_method :]
            del args[self.is_method : self.is_method + 2]
            if not all(is_a(operand, Tensor) for operand in operands):
                raise OperandError(f"{self.name}{self.called_as()} takes the tensors of a @ b first, by position")
            product["accum"] = Tensor(recording, recording.multiply(a._variable, b._variable))
        others = [parameter for name, parameter in self.signature.parameters.items() if name != "accum"]
        try:
            arguments = inspect.Signature(others).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise OperandError(f"{self.name}{self.called_as()} cannot take these arguments: {error}") from None
        name_arguments(recording, arguments)
        return inspect.BoundArguments(self.signature, arguments | product)

    def signature_of_calls(self) -> inspect.Signature:
        if not self.takes_accum:
            return self.signature
        names = ["self"] * self.is_method + ["a", "b"]
        others = [x for name, x in self.signature.parameters.items() if name not in ("accum", *names[:-2])]
        while any(name in self.signature.parameters for name in names[-2:]):
            names[-2:] = (f"{name}_" for name in names[-2:])
        return inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names] + others
        )

    def called_as(self) -> str:
        names = [name for name in self.signature.parameters if name != "accum"]
        names[self.is_method : self.is_method] = ["a", "b", "/"] * self.takes_accum
        return f"({', '.join(names)})"


def _shapes(operands: tuple[Any, ...]) -> str:
    return repr([getattr(operand, "shape", operand) for operand in operands])


@contextlib.contextmanager
def _watched(recording: Recording) -> Iterator[None]:
    """Counts the lines that recorded code runs, and names values after the variables that hold them."""

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        if isinstance(frame.f_globals, Globals):
            return on_event
        if (kind := recording.unfollowed.get(frame.f_code)) and not is_reading(frame):
            recording.refuse(
                f"'{frame.f_code.co_name}' is a method of {kind} whose reads cannot be followed, so it cannot be fused",
                "Make it a plain function, or call it outside and pass its result in.",
            )
        return None

    def on_event(frame: FrameType, event: str, argument: object) -> Any:
        recording.spend(1)
        if event == "return" and not frame.f_globals["__name__"].startswith("torch."):
            recording.end = Place(frame.f_code, frame.f_lineno)
            is_outermost = frame.f_code is recording.start.code
            for name, value in frame.f_locals.items():
                if is_a(value, Value):
                    recording.name(
                        value._variable, name, again=is_outermost and value._variable not in recording.inputs
                    )
        return on_event

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)


def _is_only_tensors(result: Any) -> bool:
    return all(map(_is_only_tensors, result)) if type(result) in (tuple, list) else is_a(result, Tensor)


def _rebuilding(recording: Recording, result: Any, outputs: list[Variable]) -> str:
    """The expression that makes `result` from the program's outputs, to which it adds its tensors."""
    real_kind = classes.original(type(result))
    kind = recording.reader.constant(real_kind).slot

    def listed(items: Any) -> str:
        return "".join(f"{_rebuilding(recording, item, outputs)}, " for item in items)

    def mapping(items: Any) -> str:
        pairs = (f"{recording.reader.constant(key).slot}: {listed([item])}" for key, item in items)
        return f"{{{''.join(pairs)}}}"

    if is_a(result, Tensor):
        outputs.append(result._variable)
        return f"outputs[{len(outputs) - 1}]"
    if result is None or type(result) in (bool, int, float, str):
        return recording.reader.constant(result).slot
    if type(result) in (tuple, list):
        return f"({listed(result)})" if type(result) is tuple else f"[{listed(result)}]"
    if is_a(result, dict) and is_library(real_kind.__module__):
        return mapping(result.items()) if type(result) is dict else f"{kind}({mapping(result.items())})"
    is_named_tuple = is_a(result, tuple) and hasattr(result, "_fields")
    if is_named_tuple and "_fields" in vars(real_kind):  # which has no constructor or attributes of the user's
        return f"{kind}({listed(result)})"
    if is_named_tuple or is_a(result, dict) or (not is_a(result, StandIn) and dataclasses.is_dataclass(result)):
        items = mapping(result.items()) if is_a(result, dict) else f"({listed(result if is_named_tuple else ())})"
        attributes = mapping(classes.attributes_of(result).items())
        return f"{recording.reader.constant(classes.restored).slot}({kind}, {items}, {attributes})"
    what = "an object from outside" if is_a(result, Outside) else f"a {type(result).__name__}"
    recording.refuse(
        f"a fused function cannot return {what}",
        "Return tensors and constants, alone or in tuples, lists, dicts, named tuples and dataclasses.",
    )
