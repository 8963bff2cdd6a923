"""`explain`: follows a model through its graphs with stand-ins for its tensors, and plans each graph."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, pgo
from torch._dynamo.utils import get_compilation_metrics, graph_break_reasons
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.fx import GraphModule

from epifuse import Error
from epifuse.torch._dry_run import DryRun, describe_operands, is_a_product
from epifuse.torch._model_state import standing_in
from epifuse.torch._report import Decision, source_line
from epifuse.torch._stand_ins import StandIns
from epifuse.torch._table import Explanation

_NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


def explain(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    arch: str | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    **keywords: Any,
) -> Explanation:
    """Says, for each matmul of `model(*inputs, **keywords)`, what `torch.compile` would fuse and why it stops there.

    It computes nothing, and leaves the model and its inputs as they were. With `arch`, such as "sm_90a", it plans for
    that GPU, and the tensors may be on the CPU or `meta`. `mode`, `options` and `dynamic` are `torch.compile`'s. The
    backward pass is included if a gradient is wanted.
    """
    if arch is not None and not (isinstance(arch, str) and re.fullmatch(r"sm_\d{2,3}[af]?", arch)):
        raise Error(f'arch is {arch!r}, and must name a GPU\'s architecture, such as "sm_90a"')
    walk = _Walk(DryRun(mode, options, arch))
    stand_ins, stopped = StandIns(walk.observe), ""
    with (
        _apart_from_other_compilations() as isolation,
        _graph_breaks() as breaks,
        standing_in(stand_ins, (model, inputs, keywords)) as (model, inputs, keywords),
        torch.compiler.set_stance(force_backend=walk),  # parts of it may be compiled for another back end
    ):
        compiled = torch.compile(getattr(model, "_orig_mod", model), backend=walk, dynamic=dynamic, **isolation)
        try:
            compiled(*inputs, **keywords)
        except Exception as error:
            if not (stopped := _why_it_stopped(error, bool(stand_ins.guesses))):
                raise
    backward = [decision for decisions in reversed(walk.backward) for decision in decisions]
    return Explanation(
        (*walk.forward, *backward), tuple(dict.fromkeys(breaks)), tuple(dict.fromkeys(stand_ins.guesses)), stopped
    )


class _Walk:
    """A back end that plans each graph once, and notes its decisions each time that it is called."""

    __name__ = "explain"

    def __init__(self, dry_run: DryRun) -> None:
        self.forward: list[Decision] = []
        self.backward: list[list[Decision]] = []
        self._dry_run, self._is_in_a_graph = dry_run, False

    def __call__(self, graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        first = len(self._dry_run.decisions)
        self._dry_run(_to_plan(graph), examples)
        decisions = self._dry_run.decisions[first:]

        def run(*arguments: Any) -> Any:
            self.forward += [decision for decision in decisions if not decision.backward]
            self.backward.append([decision for decision in decisions if decision.backward])
            with mock.patch.object(self, "_is_in_a_graph", True):
                return graph.forward(*arguments)

        return run

    def observe(self, op: OpOverload, arguments: Sequence[Any]) -> None:
        """Notes the matmuls that Dynamo leaves out of its graphs."""
        name, is_in_autograd = op.overloadpacket.__name__, torch._C._current_graph_task_id() != -1
        if not self._is_in_a_graph and not is_in_autograd and is_a_product(name):
            shape = describe_operands([x for x in arguments if isinstance(x, torch.Tensor)])
            reason, where = "it runs in eager mode, outside any graph", source_line(traceback.extract_stack())
            self.forward.append(Decision(f"{name} ({shape})", False, reason, where=where, shape=shape))


def _to_plan(graph: GraphModule) -> GraphModule:
    """A copy, since Inductor rewrites it. Attention loses its dropout, with which the CPU's would be two matmuls."""
    planned = GraphModule(graph, copy.deepcopy(graph.graph))
    for node in planned.graph.find_nodes(op="call_function", target=torch._C._nn.scaled_dot_product_attention):
        if len(node.args) > 4:
            node.update_arg(4, 0.0)
        else:
            node.update_kwarg("dropout_p", 0.0)
    planned.recompile()
    return planned


def _why_it_stopped(error: Exception, has_guessed: bool) -> str:
    """Empty for an error that real tensors would give too."""
    where, words = source_line(traceback.extract_tb(error.__traceback__)), _first_line(error)
    if isinstance(error, _NEEDS_DATA):
        return f"{where}: {error.func} needs real data"
    if re.search(r"numpy|data pointer|DLPack|has no data", words, re.IGNORECASE):
        return f"{where}: it needs real data"
    return f"{where}: after a guess, {type(error).__name__}: {words}" if has_guessed else ""


@contextlib.contextmanager
def _graph_breaks() -> Iterator[list[str]]:
    """The list is filled at the end."""
    breaks: list[str] = []
    first, earlier = len(graph_break_reasons), {id(record): record for record in get_compilation_metrics()}
    yield breaks
    found = [(each.user_stack, _first_line(each.reason)) for each in graph_break_reasons[first:]]
    del graph_break_reasons[first:]
    for record in get_compilation_metrics():  # a break in a loop, for one, costs its whole function
        if id(record) not in earlier and record.fail_reason and record.fail_user_frame_filename:
            frame = traceback.FrameSummary(record.fail_user_frame_filename, record.fail_user_frame_lineno, "")
            found.append(([frame], f"{_first_line(record.fail_reason)}, so its function runs in eager mode"))
    for stack, reason in found:
        breaks.append(
            f"{source_line(stack) or 'PyTorch'}: {re.sub('generic_jump.*', 'Data-dependent branching', reason)}"
        )


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]


@contextlib.contextmanager
def _apart_from_other_compilations() -> Iterator[dict[str, Any]]:
    """Keeps the user's compiled code, and keeps ours from using up its recompilations or making its sizes dynamic.

    It gives keywords for `torch.compile`.
    """
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    earlier = {id(code): code for reference in convert_frame.input_codes.seen if (code := reference())}
    sizes = {key: len(_debug_get_cache_entry_list(code)) for key, code in earlier.items()}
    limit = torch._dynamo.config.recompile_limit
    try:
        with (
            mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
            torch._dynamo.config.patch(recompile_limit=limit if can_isolate else 2 * limit),
        ):
            yield {"isolate_recompiles": True} if can_isolate else {}
    finally:
        for code in filter(None, (reference() for reference in convert_frame.input_codes.seen)):
            # Dynamo can forget only all of a function's graphs. Before it isolates them, they share one limit.
            before, now = sizes.get(id(code), 0), len(_debug_get_cache_entry_list(code))
            if before == 0 or (not can_isolate and now > max(before, limit // 2)):
                reset_code(code)
