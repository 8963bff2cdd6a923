"""ATen's conversions between types, as expressions. The language's own casts saturate, and ATen's mostly do not."""

from __future__ import annotations

import functools
import math

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from epifuse.torch._expressions import FP8, HALVES, Expr, Unsupported, apply, computed_as, number
from epifuse.torch._nodes import arguments, has_hint, op_name

_E4M3_OVERFLOW = 464  # the greatest number that rounds to 448


def cast(x: Expr, dtype: torch.dtype, device: torch.device) -> Expr:
    if x.dtype == dtype:
        return x
    if dtype == torch.bool:
        return apply("ne", x, 0)
    if not dtype.is_floating_point:
        return _converted("to_integer", _truncated(x, dtype, device) if x.dtype.is_floating_point else x, dtype)
    if not x.dtype.is_floating_point:
        is_short = x.dtype.itemsize == 1 and dtype in HALVES  # every value fits
        x = _converted("to_float32", x, torch.float32)
        return _converted("copy", x, dtype) if is_short else cast(x, dtype, device)
    if dtype in FP8:
        return _to_fp8(x, dtype)
    return _converted("to_half" if dtype in HALVES and x.dtype not in FP8 else "copy", x, dtype)


def scalar(value: object, dtype: torch.dtype, device: torch.device) -> Expr:
    """A Python number or a size, as a tensor of that type would hold it."""
    if isinstance(value, torch.SymInt) and has_hint(value):
        fits = dtype in (torch.int64, torch.bool) or dtype.is_floating_point or _holds(dtype, value)
        if fits:
            wide = torch.float32 if dtype.is_floating_point else torch.int64
            return cast(Expr("full", (), wide, (), (value,)), dtype, device)
    elif isinstance(value, int | float):
        if dtype.is_floating_point:
            return number(rounded(value, dtype), dtype)
        if dtype == torch.bool or _holds(dtype, value):
            return number(value, dtype)
    raise Unsupported(f"a program cannot take the number {value} as {dtype}")


@functools.lru_cache(maxsize=1024)
def _rounded(text: str, dtype: torch.dtype) -> float:
    with unset_fake_temporarily():
        return torch.tensor(float(text), dtype=torch.float64, device="cpu").to(dtype).item()


def rounded(value: float, dtype: torch.dtype) -> float:
    return _rounded(repr(float(value)), dtype)  # as a key, -0.0 would equal 0.0


def _holds(dtype: torch.dtype, value: float | torch.SymInt) -> bool:
    limits = torch.iinfo(dtype)
    return statically_known_true(value >= limits.min) and statically_known_true(value <= limits.max)


def _converted(op: str, x: Expr, dtype: torch.dtype) -> Expr:
    return x if x.dtype == dtype else Expr(op, (x,), dtype, x.shape)


def _truncated(x: Expr, dtype: torch.dtype, device: torch.device) -> Expr:
    """The 32- or 64-bit integer that ATen wraps into `dtype`. What does not fit gets what the processor gives."""
    wide = torch.int64 if dtype in (torch.uint8, torch.int64) else torch.int32
    saturated, least = _converted("to_integer", x, wide), torch.iinfo(wide).min
    if dtype != wide and _is_clamped(x, torch.iinfo(torch.int32).max // 2):  # NaN wraps to 0 either way
        return _converted("to_integer", x, torch.int32)
    if device.type != "cuda":
        return apply("where", apply("lt", apply("abs", x), -least), saturated, least)
    return apply("where", apply("isnan", x), least, saturated) if wide == torch.int64 else saturated


def _to_fp8(x: Expr, dtype: torch.dtype) -> Expr:
    if not _is_clamped(x, torch.finfo(dtype).max):
        if dtype == torch.float8_e5m2:
            raise Unsupported("a cast to float8_e5m2 overflows to infinity, unless a clamp comes first")
        if _e4m3_overflows_to_nan():
            x = apply("where", apply("gt", apply("abs", x), _E4M3_OVERFLOW), math.nan, x)
    return _converted("to_fp8", x.typed(computed_as(x.dtype)), dtype)


@functools.cache
def _e4m3_overflows_to_nan() -> bool:
    """Later releases of PyTorch saturate."""
    return math.isnan(rounded(math.inf, torch.float8_e4m3fn))


def _is_clamped(x: Expr, limit: float) -> bool:
    """Whether every element is NaN or at most `limit` in size."""
    bounds = {"clamp_min": -math.inf, "clamp_max": math.inf}
    node = x.node if x.op == "read" else None
    while isinstance(node, Node) and (name := op_name(node)) in (*bounds, "convert_element_type", "round", "reshape"):
        source, *rest = arguments(node).values()
        if name in bounds:
            if not isinstance(rest[0], int | float) or abs(rest[0]) > limit:
                break
            bounds[name] = rest[0]
        elif name == "convert_element_type" and rest[0] not in (torch.float32, *HALVES):
            break
        node = source
    return all(map(math.isfinite, bounds.values()))
