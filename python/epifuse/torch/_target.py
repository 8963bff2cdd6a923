"""The GPU that a product is planned for."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from epifuse.torch._settings import Settings


@dataclass(frozen=True)
class Target:
    arch: str
    """As the compiler takes it: empty for the device's own."""
    device: int
    is_gpu: bool
    """Whether epifuse has kernels for the device."""
    is_hopper: bool

    @property
    def uses_tf32(self) -> bool:
        return self.is_gpu and torch.backends.cuda.matmul.fp32_precision == "tf32"


def target_of(device: torch.device, arch: str | None) -> Target:
    """`arch` names a GPU to plan for, wherever the tensors are."""
    if arch:
        return Target(arch, 0, is_gpu=True, is_hopper=arch.startswith("sm_90"))
    if device.type == "cuda" and not torch.version.hip and (major := torch.cuda.get_device_capability(device)[0]) >= 8:
        return Target("", device.index or 0, is_gpu=True, is_hopper=major == 9)
    return Target("", 0, is_gpu=False, is_hopper=False)


def has_fast_kernels(device: torch.device, settings: Settings) -> bool:
    """Whether to make the rewrites that are known to pay on Hopper."""
    return settings.force or target_of(device, settings.arch).is_hopper
