import enum
from collections.abc import Sequence
from typing import Any

VERSION: str
DTYPES: tuple[str, ...]
"""PyTorch's names of the element types. An `int` named `dtype` is a position in it."""

class Backend(enum.Enum):
    auto = 0
    hopper = 1
    portable = 2
    cutlass = 3
    cpu = 4

class Target(enum.Enum):
    cuda = 0
    ptx = 1
    cubin = 2
    cutlass = 3

class Tensor:
    """Memory described by hand. Strides count elements; `device` is a GPU's index, or -1 for the host."""

    owner: object
    def __init__(self, address: int, dtype: int, shape: Sequence[int], strides: Sequence[int], device: int) -> None: ...

class Estimate:
    """What a call is predicted to cost. Times are an H100's, in a stream of calls whose operands are not in L2."""

    microseconds: float
    """All kernels, launches included."""
    product_microseconds: float
    """The same products with a bare store, and with aligned operands that are read in place."""
    repack_microseconds: float
    sweep_microseconds: float
    kernels: int
    temporary_bytes: int
    """What the tiles store to the workspace because they cannot express what follows. Partial sums do not count."""
    scattered_bytes: int
    """Full-size outputs that are stored by plain, uncoalesced writes."""
    tiles: int
    sms: int

class Program:
    def __init__(
        self,
        text: bytes,
        origin: bytes,
        out_dtype: int | None,
        fast_accum: bool,
        tf32: bool,
        tune: bool,
        max_sms: int,
        backend: Backend,
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def parameters(self) -> list[str]: ...
    @property
    def takes_accum(self) -> bool: ...
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any: ...
    def launch(self, inputs: tuple[Any, ...], out: tuple[Any, ...], /) -> None: ...
    def outputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> list[tuple[str, str, tuple[int, ...]]]:
        """The name, type and shape of each output. Like `explain` and `emit`, it reads layouts alone."""

    def traced_outputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> list[tuple[str, str, tuple[int, ...]]]:
        """The same from the text alone, whether or not one kernel can run it."""

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any], arch: str, /) -> str: ...
    def estimate(self, args: tuple[Any, ...], kwargs: dict[str, Any], arch: str, /) -> Estimate: ...
    def emit(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Target, arch: str, /) -> bytes: ...
    def compiler_logs(self, args: tuple[Any, ...], kwargs: dict[str, Any], arch: str, /) -> list[str]:
        """What NVRTC and ptxas say of each kernel of this call."""
    def configurations(self, args: tuple[Any, ...], kwargs: dict[str, Any], arch: str, /) -> list[str]:
        """The labels that `EPIFUSE_CONFIG` may name for this call, the cost model's first choice first."""

def host_array(shape: Sequence[int], dtype: int, /) -> Any: ...
def reset_adapters() -> None: ...
def add_nvrtc_folder(folder: bytes, /) -> None: ...
def compile_count() -> int: ...
def add_cutlass_folder(folder: bytes, /) -> None: ...
def main(argv: Sequence[bytes], /) -> int: ...
