"""Decides, for each matmul of a graph, what to fuse with it. It changes nothing."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from epifuse import Error, ProgramError, _core
from epifuse.torch._caches import with_cache_writes
from epifuse.torch._decodings import decoded_weights, find_decodings
from epifuse.torch._estimate import (
    decoding_time,
    is_slow_route,
    pays_to_reduce,
    saving,
    time_of_cache_writes,
    time_of_pass,
)
from epifuse.torch._experts import interleave_scatters, read_gathers_in_place
from epifuse.torch._expressions import Expr, Kind, Unsupported
from epifuse.torch._flow import Flow, Value
from epifuse.torch._fusion import Fusion, make_fusion
from epifuse.torch._inputs import make_region
from epifuse.torch._matmuls import operands_of
from epifuse.torch._nodes import fake
from epifuse.torch._norms import Norm, find_norms, scaled_afterwards
from epifuse.torch._op import first_line, log
from epifuse.torch._printer import Printed, print_region
from epifuse.torch._products import read_cats_in_parts, undo_padding, undo_sparse_padding
from epifuse.torch._region import Reach, Region, grow
from epifuse.torch._settings import Settings, unmet_option
from epifuse.torch._sizes import Sizes
from epifuse.torch._sums import find_sums
from epifuse.torch._target import Target, has_fast_kernels, target_of
from epifuse.torch._turns import order_products, shared_a
from epifuse.torch._verdict import Verdict

_LEAST_SAVING = 0.5  # microseconds; less is within the estimate's error
_MOST_MEMBERS = 300
_MOST_SIDE_BY_SIDE = 6
_RETRIED_MEMBERS = 400  # once refused regions had that many in all, each refusal halves, so planning takes linear time


class Planner:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._settings = settings
        self._sizes = Sizes(graph)
        self._fused_a: set[Hashable] = set()
        self._warned: set[str] = set()
        self._bound: dict[Value, float] = {}
        """The products that share a norm's work and so must be fused, each with its credit for the norm's kernel."""
        self._norm_credits: dict[Hashable, float | None] = {}  # a model's layers are alike
        self.verdicts: list[Verdict] = []
        option = unmet_option()
        norms = [] if option or config.emulate_precision_casts else find_norms(graph)
        self._flow = flow = Flow(graph)
        for value in flow.values.values():
            if value.matmuls and (option or not value.expression):
                self._settle(Verdict([value], value.obstacle or f"epifuse cannot honour the option {option}"))
        if option:
            return
        undo_padding(flow)
        undo_sparse_padding(flow)
        read_cats_in_parts(flow)
        read_gathers_in_place(flow)
        interleave_scatters(flow)
        self._decode_weights()
        if not config.emulate_precision_casts:
            self._join_sums()
        families = order_products(flow)
        norms_by_turn = {flow.values[norm.scale].turn: norm for norm in norms}
        for family in families:
            if len(family) == 1 and (norm := norms_by_turn.get(family[0].turn)):
                self._move_scale(family[0], norm, families)
            for verdict in self._verdicts_on([family]):
                self._settle(self._writing_caches(verdict))

    def _decode_weights(self) -> None:
        for found in find_decodings(self._flow):
            drafts = [self._flow.draft(x.value, x.expression, x.matmuls) for x in found]
            verdicts = [self._judge([draft]) for draft in drafts]
            # Each verdict counts Inductor's decoding as spared, but Inductor would decode a shared weight once.
            gain = sum(verdict.gain for verdict in verdicts) - sum(map(decoding_time, drafts[1:]))
            if all(verdict.is_fused for verdict in verdicts) and (self._settings.force or gain > 0):
                for x in found:
                    self._flow.redefine(x.value, x.expression, x.matmuls)
            elif not found[0].value.is_product:  # no other verdict will come
                self._settle(Verdict(drafts, verdicts[0].reason, saved=verdicts[0].saved))

    def _join_sums(self) -> None:
        for found in find_sums(self._flow):
            # The main loop that decodes takes no second stretch of K.
            may_pay = self._target_of(found.value).is_gpu and not decoded_weights(found.expression)
            if self._settings.force or may_pay:
                joined = self._flow.draft(found.value, found.expression, found.matmuls)
                if self._judge([joined]).is_fused:
                    self._flow.redefine(found.value, found.expression, found.matmuls)

    def _move_scale(self, before: Value, norm: Norm, families: list[list[Value]]) -> None:
        """Across the products after the norm, if they and the one before it gain by that."""
        moved = scaled_afterwards(norm, self._flow)
        apart = self._judge([before]) if moved and has_fast_kernels(fake(before.node).device, self._settings) else None
        if apart is None or apart.fusion is None:
            return
        kind = (
            apart.fusion.spec,
            *(str(fake(x)) for product in (before, *moved) for x in product.computes.nodes("load")),
        )
        if kind not in self._norm_credits:
            after = [family for family in families if not moved.keys().isdisjoint(family)]
            self._norm_credits[kind] = self._try_moving(apart, norm, moved, after)
        if (credit := self._norm_credits[kind]) is not None:
            self._redefine(moved)
            self._bound |= {before: credit} | dict.fromkeys(moved, 0)

    def _try_moving(
        self, apart: Verdict, norm: Norm, moved: Mapping[Value, Expr], after: list[list[Value]]
    ) -> float | None:
        """What the product before the norm would save beyond `saving`'s count, or None if it does not pay."""
        bound, originals = self._bound, {product: product.computes for product in moved}
        lost = sum(verdict.gain for verdict in self._verdicts_on(after))
        self._redefine(moved)
        self._bound = bound | dict.fromkeys([*apart.products, *moved], 0)
        joined, verdicts = self._judge(apart.products), list(self._verdicts_on(after))
        self._redefine(originals)
        self._bound = bound

        results = [self._flow.values[node].whole for node in (norm.unscaled, norm.scale)]
        is_fused = joined.is_fused and all(x.is_fused or moved.keys().isdisjoint(x.products) for x in verdicts)
        if not (is_fused and joined.region and set(results).issubset(joined.region.body)):
            return None
        if self._settings.force:
            return 0
        assert apart.region and apart.fusion and joined.fusion
        if self._flow.values[operands_of(norm.matmuls[0])[0]].whole in apart.region.body:
            return None  # a tile finishes so narrow a norm, and there is no kernel to save
        slower = joined.fusion.estimate().microseconds - apart.fusion.estimate().microseconds
        saved = (apart.saved or 0) + time_of_pass(results[0]) - slower
        lost -= sum(verdict.gain for verdict in verdicts)
        return saved - joined.gain if saved - lost - apart.gain > _LEAST_SAVING else None

    def _writing_caches(self, verdict: Verdict) -> Verdict:
        """The verdict with the writes of its results into caches, if they pay."""
        region = with_cache_writes(verdict.region, self._flow) if verdict.region and verdict.fusion else None
        if region is None or verdict.fusion is None:
            return verdict
        try:
            fusion, estimate = self._checked(region, print_region(region, self._views_of_a(verdict.products)))
        except (Error, Unsupported):
            return verdict
        saved = verdict.saved
        if estimate and saved is not None:
            saved += time_of_cache_writes(region) - estimate.microseconds + verdict.fusion.estimate().microseconds
        pays = saved is not None and saved > (verdict.gain if verdict.is_fused else _LEAST_SAVING)
        if not pays and not (self._settings.force and verdict.is_fused):
            return verdict
        reason = verdict.reason if verdict.is_fused else "it writes into a cache"
        return Verdict(verdict.products, reason, region, fusion, saved, is_fused=True)

    def _redefine(self, expressions: Mapping[Value, Expr]) -> None:
        for product, expression in expressions.items():
            self._flow.redefine(product, expression, product.matmuls)

    def _verdicts_on(self, families: list[list[Value]]) -> Iterator[Verdict]:
        """Each is reached when it is asked for, so the caller may settle the one before."""
        for family in families:
            while family:
                yield (verdict := self._best_start(family))
                family = family[len(verdict.products) :]

    def _best_start(self, family: list[Value]) -> Verdict:
        """On the first product, alone or side by side with the next few."""
        best = self._judge(family[:1])
        if not (self._settings.force or self._target_of(family[0]).is_gpu):
            return best
        apart, margin = best.gain, _LEAST_SAVING
        for count in range(2, min(len(family), _MOST_SIDE_BY_SIDE) + 1):
            joined = self._judge(family[:count])
            if not self._settings.force:
                apart += self._judge(family[count - 1 : count], follows_fused_op=apart > 0).gain
            if joined.is_fused and (self._settings.force or joined.gain - apart > margin):
                best, margin = joined, joined.gain - apart
        return best

    def _settle(self, verdict: Verdict) -> None:
        verdict.record()
        self.verdicts.append(verdict)
        if verdict.is_fused:
            assert verdict.region and verdict.fusion
            self._fused_a.add(shared_a(verdict.products[0], self._flow))
            inputs = [self._flow.values[leaf.node] for leaf in verdict.fusion.printed.tensors]
            self._flow.contract(
                verdict.products[0], inputs, [self._flow.values[node] for node in verdict.fusion.outputs]
            )

    def _judge(self, products: Sequence[Value], follows_fused_op: bool = False) -> Verdict:
        try:
            region, fusion, estimate = self._largest_region(products)
            target, device = fusion.target, fake(products[0].node).device
            a = shared_a(products[0], self._flow)
            follows_fused_op |= a is not None and a in self._fused_a
            saved = saving(region, estimate, target, follows_fused_op) if estimate else None
        except Unsupported as obstacle:
            return Verdict(products, str(obstacle))
        except Exception as error:  # a bug of ours must cost one fusion, not the user's model
            if repr(error) not in self._warned:
                log.warning("Leaving %s to Inductor after an internal error", products[0], exc_info=True)
            self._warned.add(repr(error))
            return Verdict(products, f"an internal error: {error!r}")
        if self._settings.force and (target.is_gpu or device.type == "cpu"):
            return Verdict(products, "by epifuse.force", region, fusion, saved, is_fused=True)
        if saved is None:
            return Verdict(products, f"epifuse has no fast kernel for {device}", region, fusion)
        if any(product in self._bound for product in products):
            saved += self._bound.get(products[0], 0)
            return Verdict(products, "it does a part of a norm's work", region, fusion, saved, is_fused=True)
        reason = f"fusing {'saves' if saved > 0 else 'would cost'} about {abs(saved):.1f} us"
        return Verdict(products, reason, region, fusion, saved, saved > _LEAST_SAVING)

    def _largest_region(self, products: Sequence[Value]) -> tuple[Region, Fusion, _core.Estimate | None]:
        """Gives up values for as long as the compiler refuses the program."""
        banned: dict[Value, str] = {}
        most, spent = _MOST_MEMBERS, 0
        while True:
            reach = grow(products, banned, most)
            if not self._settings.force and (unprofitable := _unprofitable_reductions(reach)):
                banned |= dict.fromkeys(unprofitable, "Inductor reduces it at no cost in the loop that follows")
                reach = grow(products, banned, most)
            region = make_region(reach, banned, self._settings.force)
            printed = print_region(region, self._views_of_a(products))
            try:
                return region, *self._checked(region, printed)
            except (Error, Unsupported) as refusal:
                suspect = printed.lines.get(refusal.line) if isinstance(refusal, ProgramError) else None
                if suspect is None or suspect.is_product:
                    suspect = next((value for value in reversed(region.body) if not value.is_product), None)
                if suspect is None:
                    raise Unsupported(first_line(refusal)) from None
                banned[suspect] = f"the compiler refuses it: {first_line(refusal)}"
                spent += len(reach.members)
                if spent > _RETRIED_MEMBERS:
                    most = min(most, len(reach.members)) // 2

    def _checked(self, region: Region, printed: Printed) -> tuple[Fusion, _core.Estimate | None]:
        first = region.reach.first
        for size in [*printed.sizes, *(x for leaf in printed.tensors if leaf.op == "label" for x in leaf.shape)]:
            if isinstance(size, torch.SymInt):
                self._sizes.require(size)
        target = self._target_of(first)
        options = {"fast_accum": first.uses_fast_accum, "tf32": target.uses_tf32, **self._settings.program_options()}
        fusion = make_fusion(first.node, printed, [value.node for value in region.outputs], options, target)
        fusion.check()
        estimate = fusion.estimate() if target.is_gpu else None
        if estimate and not self._settings.force and is_slow_route(region, estimate):
            raise Unsupported("it would run by a slow route")
        return fusion, estimate

    def _target_of(self, product: Value) -> Target:
        return target_of(fake(product.node).device, self._settings.arch)

    @staticmethod
    def _views_of_a(products: Sequence[Value]) -> dict[Node, Node]:
        views = [product.term.operands[0] for product in products]
        return {view.node: views[0].node for view in views[1:] if view.op == "load"}


def _unprofitable_reductions(reach: Reach) -> list[Value]:
    across_tiles = (value for value, is_after in reach.members.items() if is_after and value.kind is Kind.REDUCTION)
    return [value for value in across_tiles if not pays_to_reduce(value)]
