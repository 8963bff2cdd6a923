"""`torch.compile(model, backend="epifuse")`, and `explain` to see what it fuses.

The logger "epifuse.torch" gives each matmul's decision at the level INFO, whenever a graph is planned.
"""

import epifuse._pytorch  # noqa: F401 (registers the op of fused functions, which a saved graph may hold)
from epifuse.torch._backend import backend
from epifuse.torch._explain import explain
from epifuse.torch._report import Decision
from epifuse.torch._table import Explanation

__all__ = ["Decision", "Explanation", "backend", "explain"]
