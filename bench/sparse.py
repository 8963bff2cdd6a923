"""What pruning buys: a linear layer with bias and GELU, by epifuse's sparse kernel and by its dense one.

    python bench/sparse.py [--seconds 1]

Both multiply the same 2:4 weight, and are timed as race.py does it. Their results must agree.
"""

import argparse

import torch
from layer_workloads import prune
from race import capture, cold_input_sets, time_in_turn
from torch import Tensor

import epifuse

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# M, N and K.
SHAPES = [(4608, 12288, 3072), (128, 14336, 4096), (16, 14336, 4096), (1, 4096, 14336)]
TYPES = {"bf16": (BF16, False), "fp8": (FP8, False), "fp8, fast_accum": (FP8, True)}
BODY = "return F.gelu(F.linear(x, {}) * scale + bias, approximate='tanh')"


def race(dtype: torch.dtype, fast_accum: bool, shape: tuple[int, int, int], seconds: float) -> dict[str, float]:
    m, n, k = shape

    def draw() -> list[Tensor]:
        with torch.device("cuda"):
            weight = prune(torch.randn(n, k, dtype=BF16)).to(dtype)
            return [torch.randn(m, k).to(dtype), torch.randn(n, dtype=BF16), weight, *epifuse.pack_sparse(weight)]

    def contestant(weight: str) -> epifuse.Fused:
        text = f"def layer(x, bias, weight, values, metadata, scale={k**-0.5}): {BODY.format(weight)}"
        return epifuse.fuse(text, out_dtype=BF16, fast_accum=fast_accum)

    # The sparse kernel reads only a third of each set.
    sets = [inputs for _ in range(3) for inputs in cold_input_sets(draw)]
    field = {"dense": contestant("weight"), "sparse": contestant("unpack_sparse(values, metadata)")}
    torch.testing.assert_close(*(fused(*sets[0]) for fused in field.values()), atol=0.02, rtol=0.02)
    return time_in_turn({name: capture(fused, sets) for name, fused in field.items()}, seconds)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="for each run of a large product; a small one takes less"
    )
    seconds = parser.parse_args().seconds
    print(f"{'type':16} {'M x N x K':>20} {'dense us':>9} {'sparse us':>9} {'ratio':>6}")
    for name, (dtype, fast_accum) in TYPES.items():
        for shape in SHAPES:
            dense, sparse = race(dtype, fast_accum, shape, seconds if shape[0] > 1024 else seconds / 20).values()
            print(
                f"{name:16} {' x '.join(map(str, shape)):>20} {dense:9.1f} {sparse:9.1f} {dense / sparse:6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
