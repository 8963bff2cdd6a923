"""The options of `torch.compile`, parted into epifuse's and Inductor's."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config, list_mode_options

from epifuse import Error, _core

_PREFIX = "epifuse."
_OURS = ("force", "tune", "max_sms", "backend")
# Each asks for eager's bits, or for bits that do not depend on the batch. Our tiles and functions give neither.
_STRICT = ["strict_pointwise", "strict_reduction", "strict_signed_zero", "batch_invariant"]
_STRICT += [f"eager_numerics.{name}" for name in ("division_rounding", "disable_ftz", "use_pytorch_libdevice")]


@dataclass(frozen=True)
class Settings:
    force: bool = False
    tune: bool = False
    max_sms: int = 0
    backend: str = "auto"
    arch: str | None = None
    """A GPU to plan for, wherever the tensors are. Only `explain` names one."""

    def program_options(self) -> dict[str, Any]:
        """Tuning picks a kernel by its time, and kernels add in different orders."""
        is_deterministic = config.deterministic or torch.are_deterministic_algorithms_enabled()
        return {"tune": self.tune and not is_deterministic, "max_sms": self.max_sms, "backend": self.backend}


def unmet_option() -> str | None:
    """An option of Inductor's that is set, and that epifuse's kernels cannot honour."""
    if getattr(config, "numerics", "default") != "default":
        return "numerics"
    return next((name for name in _STRICT if functools.reduce(_member, name.split("."), config)), None)


def _member(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)  # PyTorch 2.11 lacks some


def read_options(mode: str | None, options: Mapping[str, Any] | None) -> tuple[Settings, dict[str, Any]]:
    """PyTorch refuses `mode=` beside `options=`, so an option may name the mode."""
    given = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    mode = given.pop("mode", mode)
    given = {**(list_mode_options(mode) if mode else {}), **given}
    ours = {key.removeprefix(_PREFIX): value for key, value in given.items() if key.startswith(_PREFIX)}
    theirs = {key: value for key, value in given.items() if not key.startswith(_PREFIX)}
    for name, value in ours.items():
        _check(name, value)
    autotune = any(theirs.get(key, getattr(config, key)) for key in ("max_autotune", "max_autotune_gemm"))
    flags = bool(ours.get("force")), bool(ours.get("tune", autotune))
    return Settings(*flags, ours.get("max_sms") or 0, ours.get("backend", "auto")), theirs


def _check(name: str, value: Any) -> None:
    if name not in _OURS:
        raise Error(f"there is no option {_PREFIX}{name}; there are mode, {', '.join(_PREFIX + key for key in _OURS)}")
    if name == "max_sms":
        is_valid, wanted = value is None or (type(value) is int and value >= 0), "a number of SMs, or None for all"
    elif name == "backend":
        is_valid, wanted = value in list(_core.Backend.__members__), f"one of {', '.join(_core.Backend.__members__)}"
    else:
        is_valid, wanted = value in (False, True), "True or False"
    if not is_valid:
        raise Error(f"{_PREFIX}{name} is {value!r}, and must be {wanted}")
