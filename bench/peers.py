"""Races epifuse against QuACK, cuDNN's graph API and cuBLASLt's epilogues, by race.py's method.

    python peers.py [--only NAME,...] [--contestants untuned,quack,cudnn,cublaslt] [--json FILE]

It needs quack-kernels and nvidia-cudnn-frontend. Each workload has a process of its own: all compile
at once, then each has the GPU alone. A peer enters the fastest of its candidates (QuACK's tile
configurations, cuDNN's plans) that passes the check. Peers get the layouts they prefer: output rows
padded to 16 bytes, and for QuACK gate and up weights interleaved beforehand.
"""

from __future__ import annotations

import argparse
import json
import math
import time
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import race
import torch
from torch import Tensor
from workers import Row, Trial, Worker, await_file, take_step
from workloads import BF16, FP8, FP32, WORKLOADS, Workload

Candidates = Iterator[tuple[str, Callable]]
EXPERTS = 128


def grouped_swiglu(a: Tensor, b: Tensor, starts: Tensor) -> Tensor:
    if a.dtype == FP32:  # the reference run
        product = torch.cat([rows @ w for rows, w in zip(a.split(starts.diff().int().tolist()), b, strict=True)])
    else:
        product = torch._grouped_mm(a, b, starts[1:])
    gate, up = product.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class Grouped(Workload):
    """Rows routed to experts uniformly at random."""

    def inputs(self, device: str = "cuda") -> list[Tensor]:
        m, n, k = self.mnk
        routes = torch.randint(EXPERTS, (m,), generator=torch.Generator().manual_seed(0))
        starts = (routes + 1).bincount(minlength=EXPERTS + 1).cumsum(0).to(device, torch.int32)
        normal = partial(torch.randn, device=device, dtype=self.dtype)
        return [normal(m, k), (normal(EXPERTS, n, k) * k**-0.5).mT, starts]

    def bare_gemm(self, a: Tensor, b: Tensor, *extras: Tensor) -> Tensor:
        return torch._grouped_mm(a, b, extras[0][1:])


ROWS = {w.name: w for w in [*WORKLOADS, Grouped("moe_swiglu", (32768, 1536, 2048), BF16, grouped_swiglu)]}


def new_output(workload: Workload, n: int, device: torch.device) -> Tensor:
    dtype = BF16 if workload.dtype == FP8 else workload.dtype
    return torch.empty(workload.mnk[0], -(-n // 8) * 8, dtype=dtype, device=device)[:, :n]


def quack_epilogue(workload: Workload):
    """The workload in QuACK's front end, which its gemm_act, gemm_gated and gemm_dact also ride on."""
    from quack import activation as act
    from quack.epilogue import ops
    from quack.epilogue.frontend import gemm_epilogue, unpack

    # fmt: off
    def plain(acc): return {"D": acc}
    def shared_relu(acc, c): return {"D": (z := act.relu(acc)) + (z + c), "aux": z}
    def tanh_bias(acc, col): return {"D": acc + act.tanh(col), "aux": acc}
    def two_outputs(acc, c, tile, col):
        return {"aux": (f := 0.5 * acc + (0.25 * c + tile)), "D": act.relu(f + 1.0) + col + f}
    def bias_gelu_tanh(acc, row): return {"D": act.gelu_tanh_approx(acc + row)}
    def bias_gelu_saved(acc, row): return {"aux": (pre := acc + row), "D": act.gelu_erf(pre)}
    def gate_residual(acc, row, gate, c): return {"D": c + gate * (acc + row)}
    def residual(acc, c): return {"D": acc + c}
    def swiglu(acc): return {"aux": act.swiglu_tanh(*unpack(acc))}
    def residual_sumsq(acc, c): return {"D": (h := acc + c), "total": (h, h)}
    def gelu_backward(acc, c): return {"D": (dx := act.dgelu_tanh_approx(c, acc)[0]), "total": dx}
    def logsumexp(acc): return {"total": acc}
    def softcap(acc): return {"D": 30.0 * act.tanh(acc * (1 / 30))}
    def fp8_gelu(acc, col, sb, row): return {"D": act.gelu_tanh_approx(acc * col * sb + row)}
    def fp8_gate_residual(acc, col, sb, row, gate, c): return {"D": c + gate * (acc * col * sb + row)}
    # fmt: on

    name = workload.fn.__name__.removeprefix("grouped_").removesuffix("_fast").removesuffix("_exact")
    fn = locals()[name]
    total = {
        "residual_sumsq": ops.ColVecReduce("total", scaled=True),
        "gelu_backward": ops.RowVecReduce("total"),
        "logsumexp": ops.OnlineLSEReduce("total", check_oob=False),
    }.get(name)
    loads = {"col": ops.ColVecLoad, "row": ops.RowVecLoad, "gate": ops.RowVecLoad, "sb": ops.RowVecLoad}
    return gemm_epilogue(
        outputs=("aux",) if name in ("shared_relu", "tanh_bias", "two_outputs", "bias_gelu_saved", "swiglu") else (),
        ops={arg: loads[arg](arg) for arg in fn.__code__.co_varnames[: fn.__code__.co_argcount] if arg in loads},
        outs={"total": total} if total else None,
        mode="acc_pair" if name == "swiglu" else None,
    )(fn)


def quack_configs(workload: Workload) -> list[dict]:
    """Its autotuner's sm90 space, strongest first, and hand-picked tiles where that space has none to suit."""

    def tile(m: int, n: int, pingpong: bool = False, cluster: tuple[int, int] = (1, 1), **more) -> dict:
        return dict(tile_M=m, tile_N=n, pingpong=pingpong, cluster_M=cluster[0], cluster_N=cluster[1], **more)

    shapes = [(128, 192, True), (128, 256), (256, 192), (256, 128), (128, 128, True), (192, 128, True)]
    shapes += [(128, 208, True), (128, 160, True), (256, 160), (128, 224), (256, 208)]
    if workload.dtype == FP8 and not workload.fast_accum:  # two sets of accumulators
        shapes = [(128, 128), (128, 160), (128, 192), (192, 128), (64, 192, True), (64, 128, True), (128, 128, True)]
    configs = [tile(*shape, cluster=cluster) for shape in shapes for cluster in ((2, 1), (1, 2))]
    if workload.mnk[0] <= 1024:
        small = [tile(64, n) for n in (32, 64, 128, 224)] + [tile(64, 32, tile_K=128), tile(128, 32), tile(128, 64)]
        small += [tile(m, 16, swap_ab=True) for m in (64, 128)]
        small += [tile(64, n, split_k=n // 32) for n in (64, 128, 256)]
        configs = small + configs[:10]
    elif workload.mnk[0] * workload.mnk[1] > 1 << 20 and workload.dtype != FP8:
        configs += [config | {"swap_ab": True} for config in configs[:10]]
    return configs


def quack(workload: Workload, first: list[Tensor]) -> Candidates:
    from quack.gemm import SplitKMode, _split_k_buffers

    mod, (m, n, _) = quack_epilogue(workload), workload.mnk
    gated = mod.mode == "acc_pair"
    # The kernel has fast accumulation, but no public argument reaches it.
    fixed = {"post_init_attrs": (("fp8_slow_accum", False),)} if workload.fast_accum else {}

    def call(config: dict, a: Tensor, b: Tensor, *extras: Tensor) -> tuple[Tensor, ...]:
        args = {k: t if k in ("c", "tile") else t.view(1, -1) for k, t in zip(mod.operand_names, extras, strict=False)}
        d = None if gated or workload.fn.__name__ == "logsumexp" else new_output(workload, n, a.device)
        args |= {name: new_output(workload, n // 2 if gated else n, a.device) for name in mod.outputs}
        for name, op in mod.sinks.items():
            args[name] = torch.empty(op.sink_alloc_shape((m,), n, config["tile_M"], config["tile_N"]), device=a.device)
        groups = {"cu_seqlens_m": extras[0]} if isinstance(workload, Grouped) else {}
        mod.gemm(a, b, d, args.pop("c", None), epi_args=args, b_kn=True, **config, **fixed, **groups)
        totals = [op.host_finalize(args[name]) for name, op in mod.sinks.items()]
        return tuple(t for t in (d, args.get("aux"), *totals) if t is not None)

    for config in quack_configs(workload):
        label = " ".join(f"{key}={value}" for key, value in config.items() if value)
        if "split_k" in config:  # allocated once, which spares a memset a call
            like = new_output(workload, n, first[0].device)[None]
            config["split_k_buffers"] = _split_k_buffers(
                like, SplitKMode.SERIAL, config["tile_M"], config["tile_N"], 1, 1, False
            )
        yield label, partial(call, config)


def cudnn_epilogue(name: str, g, const: Callable, acc, *x) -> list:
    """The outputs of the workload's function, as nodes of the graph `g`."""
    import cudnn

    if name.startswith("fp8_"):
        acc, x = g.mul(g.mul(acc, x[0]), x[1]), x[2:]
    total = partial(g.reduction, mode=cudnn.reduction_mode.ADD)
    match name:
        case "plain":
            return [acc]
        case "shared_relu":
            return [g.add(z := g.relu(acc), g.add(z, x[0])), z]
        case "tanh_bias":
            return [g.add(acc, x[0]), acc]
        case "two_outputs":
            f = g.add(g.mul(acc, const(0.5)), g.add(g.mul(x[0], const(0.25)), x[1]))
            return [g.add(g.add(g.relu(g.add(f, const(1.0))), x[2]), f), f]
        case "bias_gelu_tanh" | "fp8_gelu_fast" | "fp8_gelu_exact":
            return [g.gelu_approx_tanh(g.bias(acc, x[0]))]
        case "bias_gelu_saved":
            return [g.gelu(pre := g.bias(acc, x[0])), pre]
        case "gate_residual" | "fp8_gate_residual":
            return [g.add(g.mul(g.bias(acc, x[0]), x[1]), x[2])]
        case "residual":
            return [g.add(acc, x[0])]
        case "swiglu":
            return [g.mul(acc, g.mul(g.sigmoid(x[0]), x[0]))]
        case "residual_sumsq":
            return [h := g.add(acc, x[0]), total(g.mul(h, h))]
        case "gelu_backward":
            return [dx := g.gelu_approx_tanh_backward(acc, x[0]), total(dx)]
        case "softcap":
            return [g.mul(g.tanh(g.mul(acc, const(1 / 30))), const(30.0))]
    raise NotImplementedError(name)


def cudnn_plans(workload: Workload, first: list[Tensor], staged: bool) -> Candidates:
    """`staged` computes the gate (or tanh of the bias) with PyTorch first, and the rest in the graph."""
    import cudnn

    name, (m, n, _), handle = workload.fn.__name__, workload.mnk, cache(cudnn.create_handle)
    n //= 2 if name == "swiglu" else 1

    def operands(a: Tensor, b: Tensor, *extras: Tensor) -> list[Tensor]:
        if name == "swiglu":
            b, extras = b[:, n:], (a @ b[:, :n] if staged else b[:, :n],)
        elif staged:
            extras = (extras[0].tanh(),)
        return [t.view(1, 1, -1) if t.ndim == 1 else t[None] for t in (a, b, *extras)]

    single = cudnn.data_type.FLOAT
    g = cudnn.pygraph(intermediate_data_type=single, compute_data_type=single, handle=handle())
    constants = {}

    def const(value: float):
        node = g.tensor([1, 1, 1], [1, 1, 1], single, is_pass_by_value=True)
        constants[node] = torch.tensor([value])
        return node

    def results() -> list[Tensor]:
        length = {"residual_sumsq": m, "gelu_backward": n}.get(name)
        device = first[0].device
        tiles = [new_output(workload, n, device) for _ in range(len(outputs) - bool(length))]
        return tiles + ([torch.empty(length, device=device)] if length else [])

    a, b, *x = inputs = [g.tensor(list(t.shape), list(t.stride()), t.dtype) for t in operands(*first)]
    acc = g.matmul(a, b, compute_data_type=cudnn.data_type.FAST_FLOAT_FOR_FP8 if workload.fast_accum else single)
    if not staged and name in ("swiglu", "tanh_bias"):
        x = [g.matmul(a, x[0]) if name == "swiglu" else g.tanh(x[0])]
    outputs = cudnn_epilogue(name, g, const, acc, *x)
    for node, t in zip(outputs, results(), strict=True):
        t = t[None] if t.ndim == 2 else t.view(1, m, 1) if name == "residual_sumsq" else t.view(1, 1, n)
        node.set_output(True).set_dim(list(t.shape)).set_stride(list(t.stride())).set_data_type(t.dtype)
    g.validate()
    g.build_operation_graph()
    g.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK])
    g.check_support()

    @cache
    def workspace(index: int) -> Tensor:
        g.build_plan_at_index(index)
        return torch.empty(max(1, g.get_workspace_size_plan_at_index(index)), dtype=torch.uint8, device="cuda")

    def call(index: int, *tensors: Tensor) -> list[Tensor]:
        cudnn.set_stream(handle(), torch.cuda.current_stream().cuda_stream)
        made = results()
        bound = dict(zip(inputs + outputs, operands(*tensors) + made, strict=True)) | constants
        g.execute_plan_at_index(bound, workspace(index), index, handle=handle())
        return made

    for index in range(g.get_execution_plan_count()):
        yield f"{'staged ' * staged}{g.get_plan_name_at_index(index)}", partial(call, index)


def cudnn_graph(workload: Workload, first: list[Tensor]) -> Candidates:
    """Every plan that its heuristics offer. It has no log-sum-exp to fuse."""
    name = workload.fn.__name__
    if name in ("swiglu", "tanh_bias"):
        yield from cudnn_plans(workload, first, staged=True)
    if name not in ("logsumexp", "grouped_swiglu"):
        yield from cudnn_plans(workload, first, staged=False)


def cublaslt(workload: Workload, first: list[Tensor]) -> Candidates:
    """The workloads that are one cuBLAS call through PyTorch."""
    match workload.fn.__name__:
        case "plain":
            yield "mm", torch.mm
        case "bias_gelu_tanh":
            yield "_addmm_activation", lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True)
        case "residual":
            yield "addmm", lambda a, b, x: torch.addmm(x, a, b)


def candidates(name: str, workload: Workload, first: list[Tensor]) -> Candidates:
    if peer := {"quack": quack, "cudnn": cudnn_graph, "cublaslt": cublaslt}.get(name):
        yield from peer(workload, first)
    else:
        torch._dynamo.reset()
        yield name, race.contestant(name, workload.fn)


def arranged(name: str, workload: Workload, inputs: list[Tensor]) -> list[Tensor]:
    if name != "quack" or "swiglu" not in workload.name:
        return inputs
    a, b, *extras = inputs
    return [a, torch.stack(b.mT.chunk(2, dim=-2), dim=-2).flatten(-3, -2).mT, *extras]


def build(name: str, workload: Workload, first: list[Tensor], limit_s: float, row: Row) -> dict[str, Callable]:
    """Calls each candidate once, until the time is up."""
    built, rejected, began = {}, row["rejected"].setdefault(name, {}), time.perf_counter()
    try:
        for label, fn in candidates(name, workload, first):
            if label in built or label in rejected:
                continue
            if built and time.perf_counter() - began > limit_s:
                rejected[label] = "out of compile time"
                continue
            try:
                fn(*first)
                torch.cuda.synchronize()
                row["first_call_s"].setdefault(name, time.perf_counter() - began)
                if name in race.OURS and not race.fused_ops(fn, first):
                    raise RuntimeError("no epifuse op ran")
                built[label] = fn
            except Exception:
                rejected[label] = traceback.format_exc(-2)[-700:]
    except Exception:
        rejected["setup"] = traceback.format_exc(-2)[-1500:]
    row["all_candidates_s"][name] = time.perf_counter() - began
    return built


def fastest(
    name: str, built: dict[str, Callable], input_sets: list, expected: tuple, seconds: float, row: Row
) -> race.Captured:
    """Short runs, there and back, pick the finalists. Sustained runs pick the winner."""
    sweep = row["sweep_us"][name] = dict.fromkeys(built, 0.0)
    for label in [*built, *reversed(built)]:
        sweep[label] += race.capture(built[label], input_sets).sustain_us(seconds / 10) / 2
    finalists = {}
    for label in sorted(sweep, key=sweep.get):
        captured = race.capture(built[label], input_sets)
        if problem := race.fault(captured.fresh_outputs(), *expected):
            row["rejected"][name][label] = problem
            continue
        finalists[label] = captured
        if len(finalists) == (4 if name == "quack" else 2):
            break
    if not finalists:
        raise RuntimeError("no candidate ran and passed")
    final = row["finals_us"][name] = race.time_in_turn(finalists, seconds / 2)[0] if len(finalists) > 1 else sweep
    row["chosen"][name] = min(finalists, key=final.get)
    return finalists[row["chosen"][name]]


class PeerTrial(Trial):
    """The steps are `prepare` and `race`."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        super().__init__("first_call_s", "all_candidates_s", "rejected", "sweep_us", "finals_us", "chosen")
        self.workload, self.args, self.names = ROWS[name], args, args.contestants.split(",")
        if isinstance(self.workload, Grouped) and "inductor" not in self.names:
            self.names.append("inductor")

    def prepare(self) -> None:
        workload, limit_s = self.workload, self.args.compile_seconds
        torch.set_grad_enabled(False)
        # So that no contestant's first call pays for PyTorch's start.
        race.contestant("inductor", lambda x: x + 1)(torch.ones(8, device="cuda"))
        self.input_sets = race.cold_input_sets(workload.inputs)
        self.sets = {name: [arranged(name, workload, inputs) for inputs in self.input_sets] for name in self.names}
        self.built = {name: build(name, workload, self.sets[name][0], limit_s, self.row) for name in self.names}
        workload.bare_gemm(*self.input_sets[0])

    def references(self) -> tuple:
        first = self.input_sets[0]
        return self.workload.fn(*first), self.workload.fn(*(t.float() for t in first))

    def race(self) -> None:
        row, seconds, first = self.row, self.args.seconds, self.input_sets[0]
        field, expected = {"gemm": race.capture(self.workload.bare_gemm, self.input_sets)}, self.references()
        field["gemm"].sustain_us(seconds)
        for name in self.names:
            with self.attempt(name):
                if self.built[name] or row["rejected"][name]:
                    field[name] = fastest(name, self.built[name], self.sets[name], expected, seconds, row)
        times, row["spread"] = race.time_in_turn(field, seconds)

        race.redraw(self.workload, first)
        expected = self.references()
        for name in field.keys() - {"gemm"}:
            race.overwrite(self.sets[name][0], arranged(name, self.workload, first))
            if problem := race.fault(field[name].fresh_outputs(), *expected):
                row["failed"][name] = problem
                del times[name]
        row["us"] = times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(ROWS), help="workload names, in the order to time them")
    parser.add_argument("--contestants", default="untuned,quack,cudnn,cublaslt", help="also any of race.py's")
    parser.add_argument("--seconds", type=float, default=0.4)
    parser.add_argument("--compile-seconds", type=float, default=60, help="for one peer's candidates on one workload")
    parser.add_argument("--json", type=Path, help="write every figure to this file, as it comes")
    parser.add_argument("--after", type=Path, help="compile now, but time nothing until this file exists")
    args = parser.parse_args()

    workers = [Worker(partial(PeerTrial, name, args), name=name) for name in args.only.split(",")]
    rows, began = {worker.row["name"]: worker.row for worker in workers}, time.monotonic()
    columns = ["gemm", *args.contestants.split(",")]
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "seconds": args.seconds, "rows": rows}

    def show(row: Row) -> None:
        cells = "".join(f"{row['us'].get(column, math.nan):10.1f}" for column in columns)
        print(f"{row['name']:20}{cells}{row.get('spread', math.nan):10.1%} {row['failed'] or ''}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(report, indent=1))

    try:
        prepared = list(take_step("prepare", workers, len(workers), math.inf, 60 + 2 * args.compile_seconds))
        await_file(args.after)
        print(f"compiled in {time.monotonic() - began:.0f} s")
        print(f"{'':20}" + "".join(f"{column:>10}" for column in [*columns, "spread"]))
        for worker in prepared:
            if not worker.alive:
                show(worker.row)
        for worker in take_step("race", workers, 1, math.inf, 20 + 60 * args.seconds):
            worker.stop()
            show(worker.row)
    finally:
        for worker in workers:
            worker.stop()


if __name__ == "__main__":
    main()
