"""A checkpoint around compiled code calls it again in the backward pass, and must then get the same graph."""

from __future__ import annotations

from typing import Any

import torch


def is_in_checkpoint() -> bool:
    """Or under another hook on saved tensors, which looks the same."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def prefer_earliest_graphs() -> None:
    """Dynamo would try its latest graph first. A dynamic one takes a static one's sizes too, but saves other tensors.

    This is the remedy that PyTorch's own `CheckpointError` names. It holds for the process, and changes no result.
    """
    frames: Any = torch._C._dynamo.eval_frame
    frames._set_lru_cache(False)
