"""What flows where in a program's steps, and the two rewrites that need to know: for training and for autocast."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import NamedTuple

from epifuse._steps import Attribute, Starred, Step, Steps, Symbol, Variable, variables_in

# Each product's leading parameters, with every keyword that names them. The last two are its operands.
AUTOCAST_PRODUCTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("@", "matmul", "mm", "bmm", "linear"), ("input", "other mat2 weight")),
    **dict.fromkeys(("addmm", "baddbmm"), ("input", "mat1 batch1", "mat2 batch2")),
}
PRODUCTS = AUTOCAST_PRODUCTS | dict.fromkeys(
    ("_int_mm", "scaled_mm", "_scaled_mm", "grouped_mm", "_grouped_mm", "scaled_grouped_mm", "_scaled_grouped_mm"),
    ("input mat_a", "mat2 mat_b"),
)

VIEWS = frozenset(
    """reshape view reshape_as view_as flatten unflatten squeeze unsqueeze expand broadcast_to expand_as permute
    transpose swapaxes swapdims t movedim moveaxis identity contiguous detach clone chunk split split_with_sizes unbind
    select narrow""".split()
)
CASTS = frozenset("to type type_as float half bfloat16 long int char byte bool".split())
_LAYOUT = tuple("shape ndim dtype device size dim numel len zeros_like ones_like full_like".split())
# The derivatives of these need none of their arguments, but for a dropout's seed.
_LINEAR = VIEWS | CASTS | {"dropout"}
_LINEAR |= set("+ - add sub subtract rsub neg negative sum mean cat concat concatenate stack".split())
# These have no step or kink, at which a value that was rounded might fall on the other side.
_SMOOTH = (_LINEAR - CASTS) | set(
    """[] * / ** mul multiply div divide true_divide pow square sqrt rsqrt reciprocal multiply_add addcmul lerp erf gelu
    silu sigmoid expit logsigmoid tanh softplus mish glu rms_norm layer_norm normalize var std softmax log_softmax
    logsumexp gather index_select cross_entropy mse_loss""".split()
)
_ADDING = frozenset("+ - add sub subtract rsub multiply_add addcmul lerp mse_loss".split())


def is_product(step: Step) -> bool:
    return step.function in PRODUCTS


def operands_first(step: Step) -> tuple[Step, int]:
    """A product with its operands given by position, and the position of the first."""
    args, kwargs = list(step.args), dict(step.kwargs)
    leading = PRODUCTS[step.function]
    for keywords in leading[len(args) :]:
        args += [kwargs.pop(keyword) for keyword in keywords.split() if keyword in kwargs]
    return dataclasses.replace(step, args=tuple(args), kwargs=kwargs), len(leading) - 2


def _result(step: Step) -> Variable:
    return next(variables_in(step.results))


def _named_types(step: Step) -> set[str]:
    """Its own name and those of the symbols that it is given, among which is the type that it casts to."""
    symbols = (x for x in (*step.args, *step.kwargs.values()) if isinstance(x, Symbol))
    return {step.function, *(x.path.rpartition(".")[2] for x in symbols)}


def _type_givers(step: Step) -> list[object]:
    """The tensors whose type it reads, and not their elements."""
    given = (*step.args, *step.kwargs.values())
    owners = [x.owner for x in given if isinstance(x, Attribute) and x.name == "dtype"]
    return [*owners, *given[:1]] if step.function.endswith("_like") else owners


def _is_smooth(step: Step) -> bool:
    if step.function not in CASTS:
        return step.function in _SMOOTH and "rounding_mode" not in step.kwargs
    return bool(_named_types(step) & {"float", "half", "float32", "float16", "bfloat16"})


class Dataflow:
    """Follows each value back to its sources: the tensor parameters and the products that its elements come from."""

    def __init__(self, steps: Steps, tensors: tuple[bool, ...]) -> None:
        self.steps = steps
        self.products = [step for step in steps.steps if is_product(step)]
        self.tensors = [name for name, is_tensor in zip(steps.parameters, tensors, strict=True) if is_tensor]
        self._sources = {tensor: frozenset([tensor]) for tensor in self.tensors}
        self._viewed = set(self.tensors)  # the parameters, and their views
        self._needed: set[Variable] = set()
        self._kinked: set[Variable] = set()
        self._retyped: set[Variable] = set()
        for step in steps.steps:
            self._retyped.update(variables_in(step.results) if self._may_retype(step) else ())
            self._follow(step)

    def sources(self, *arguments: object) -> frozenset[Variable]:
        return frozenset().union(*(self._sources.get(x, ()) for x in variables_in(arguments, _LAYOUT)))

    def _follow(self, step: Step) -> None:
        if step.function in _LAYOUT:
            return
        every = self.sources(*step.args, *step.kwargs.values())
        moves = step.form == "unpack" or (step.form == "index" and not self.sources(step.args[1]))
        if not (moves or step.function in _LINEAR or self._scales(step)):
            self._needed |= every
        self._needed |= self.sources(step.kwargs.get("seed"))
        if not (moves or _is_smooth(step)):
            self._kinked |= every
        for result in variables_in(step.results):
            self._sources[result] = frozenset([result]) if is_product(step) else every
            if (moves or step.function in VIEWS) and self._is_view(step.args[:1]):
                self._viewed.add(result)

    def _may_retype(self, step: Step) -> bool:
        """Whether PyTorch could give its result another type, though all its sources are bfloat16."""
        given = (*step.args, *step.kwargs.values())
        if step.function == "type_as":
            given = given[1:]
        elif step.function in CASTS:
            return "bfloat16" not in _named_types(step)
        names_another = bool(_named_types(step) - {step.function, "bfloat16"})
        is_new = step.form == "call" and not self.sources(*given)
        return names_another or is_new or bool(_type_givers(step)) or not self._retyped.isdisjoint(variables_in(given))

    def _scales(self, step: Step) -> bool:
        """Whether it multiplies or divides by what no tensor affects."""
        if step.form not in ("operator", "update") or step.name not in ("*", "/"):
            return False
        return not self.sources(step.args[1]) or (step.name == "*" and not self.sources(step.args[0]))

    def _may_cancel(self, step: Step) -> bool:
        """Whether it adds or subtracts values with a common source, as `y - y.half()` does."""
        terms = map(self.sources, (*step.args, *step.kwargs.values()) if step.function in _ADDING else ())
        return any(first & second for first, second in itertools.combinations(terms, 2))

    def _is_view(self, argument: object) -> bool:
        found = list(variables_in(argument))
        return len(found) == 1 and found[0] in self._viewed

    def is_needed(self, source: Variable) -> bool:
        """Whether the backward pass reads its elements."""
        return source in self._needed

    @functools.cached_property
    def telling_casts(self) -> frozenset[Variable]:
        """The results of the casts whose rounding may decide the side of a kink, or be all that a difference leaves."""
        leading: set[Variable] = set()
        casts = []
        for step in reversed(self.steps.steps):
            leads = not leading.isdisjoint(variables_in(step.results))
            if leads and (step.function in CASTS or "dtype" in step.kwargs):
                casts.append(_result(step))
            tells = not (step.form == "unpack" or _is_smooth(step)) or self._may_cancel(step)
            if (leads or tells) and not (is_product(step) or step.function in _LAYOUT):
                leading.update(variables_in((*step.args, *step.kwargs.values()), _LAYOUT))
        return frozenset(casts)

    def saved_products(self, dtypes: tuple[str, ...]) -> dict[Variable, str]:
        """The products that the backward pass reads, and the type that each is kept in. `dtypes` are the tensors'.

        A product of bfloat16 is kept so, as PyTorch keeps it, unless the rounding could change which side of a kink
        the backward pass sees. float16 is too easily overflowed by a product that was never meant to be stored.
        """
        narrow = {tensor for tensor, dtype in zip(self.tensors, dtypes, strict=True) if dtype == "bfloat16"}
        saved = {}
        for step, at in map(operands_first, self.products):
            if (product := _result(step)) in self._needed:
                is_narrow = product not in self._retyped and self.sources(step.args[at : at + 2]) <= narrow
                saved[product] = "bfloat16" if is_narrow and product not in self._kinked else "float32"
        return saved

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def saving(self, dtypes: tuple[str, ...]) -> str:
        """The text of the program that also returns its `saved_products`."""
        saved, steps, casts = self.saved_products(dtypes), [], []
        for step in self.steps.steps:
            steps.append(step)
            if is_product(step) and (product := _result(step)) in saved:
                kept = Variable(f"{product.name}_kept")  # a later step may update the product in place
                steps.append(Step("method", "clone", (product,), results=(kept,), line=step.line))
                casts.append(_cast(kept, saved[product], f"{product.name}_saved", self.steps.last_line))
        result = (self.steps.result, *map(_result, casts))
        return dataclasses.replace(self.steps, steps=(*steps, *casts), result=result).text()

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def autocast(self, dtypes: tuple[str, ...], target: str) -> Autocast:
        """How to give the products operands of type `target`."""
        types = dict(zip(self.tensors, dtypes, strict=True))
        steps = []
        early: set[Variable] = set()  # the sources of operands that are views
        late: set[Variable] = set()  # and of those that are computed
        for step in self.steps.steps:
            if step.function in AUTOCAST_PRODUCTS:
                is_accum = self.steps.takes_accum and step is self.steps.steps[0]
                step, at = operands_first(step)
                args = list(step.args)
                for position in (at, at + 1):
                    sources, is_view = self.sources(args[position]), self._is_view(args[position])
                    if is_view and not all(types[source] in ("float32", "float16", "bfloat16") for source in sources):
                        continue
                    (early if is_view else late).update(sources)
                    if not is_accum and not isinstance(args[position], Starred):
                        steps.append(_cast(args[position], target, f"{_result(step).name}_{position}", step.line))
                        args[position] = _result(steps[-1])
                step = dataclasses.replace(step, args=tuple(args))
            steps.append(step)
        added, typed = self.sources(self.steps.result), self.sources(*map(_type_givers, self.steps.steps))
        return Autocast(
            dataclasses.replace(self.steps, steps=tuple(steps)).text(),
            tuple(tensor in early - late - added - typed for tensor in self.tensors),
            tuple(not self.steps.takes_accum and x in added and types[x] == "float32" for x in self.tensors),
        )


class Autocast(NamedTuple):
    text: str
    """Casts the operands itself, and takes all its arguments by position."""
    cast_first: tuple[bool, ...]
    """For each tensor, whether it serves only as an operand, so that the caller may as well cast it."""
    widening: tuple[bool, ...]
    """For each tensor, whether it is a float32 one that the result meets, and so widens it, unless it has no dims."""


def _cast(value: object, dtype: str, name: str, line: int) -> Step:
    return Step("method", "to", (value, Symbol(f"torch.{dtype}")), results=(Variable(name),), line=line)


@functools.lru_cache(maxsize=1024)
def dataflow(steps: Steps, tensors: tuple[bool, ...]) -> Dataflow:
    return Dataflow(steps, tensors)
