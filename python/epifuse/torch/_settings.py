"""The options of `torch.compile`, parted into epifuse's and Inductor's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch._inductor import config, list_mode_options

from epifuse import Error

_PREFIX = "epifuse."


@dataclass(frozen=True)
class Settings:
    force: bool = False
    tune: bool = False
    max_sms: int = 0


def read_options(mode: str | None, options: Mapping[str, Any] | None) -> tuple[Settings, dict[str, Any]]:
    given = {**(list_mode_options(mode) if mode else {}), **(options or {})}
    given = {key.replace("-", "_"): value for key, value in given.items()}
    ours = {key.removeprefix(_PREFIX): value for key, value in given.items() if key.startswith(_PREFIX)}
    theirs = {key: value for key, value in given.items() if not key.startswith(_PREFIX)}
    known = [field.name for field in dataclasses.fields(Settings)]
    for name, value in ours.items():
        if name not in known:
            raise Error(f"there is no option {_PREFIX}{name}; there are {', '.join(_PREFIX + key for key in known)}")
        if name == "max_sms":
            if value is not None and (type(value) is not int or value < 0):
                raise Error(f"{_PREFIX}max_sms is {value!r}, and must be a number of multiprocessors, or None for all")
        elif value not in (False, True):
            raise Error(f"{_PREFIX}{name} is {value!r}, and must be True or False")
    autotune = any(theirs.get(key, getattr(config, key)) for key in ("max_autotune", "max_autotune_gemm"))
    return Settings(bool(ours.get("force")), bool(ours.get("tune", autotune)), ours.get("max_sms") or 0), theirs
