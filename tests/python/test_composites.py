"""The functions that are made of the language's own, against PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import epifuse

EXPRESSIONS = """
    y.norm(); torch.norm(y, 1, -1); y.norm(p=3, dim=0, keepdim=True); torch.linalg.vector_norm(y, float("inf"), -1)
    y.norm(0, -1); F.normalize(y); F.normalize(y * 0, p=1, dim=-1); F.cosine_similarity(y, t[:1], dim=-1)
    F.mse_loss(y, t); F.l1_loss(y, t, reduction="sum"); F.smooth_l1_loss(y, t, reduction="none", beta=0.5)
    F.smooth_l1_loss(y, t, beta=0.0); F.huber_loss(y, t, delta=2.0); F.binary_cross_entropy_with_logits(y * 30, t)
    F.binary_cross_entropy_with_logits(y, t, t[0], reduction="none", pos_weight=t[1]); y.tril(); torch.triu(y, 2)
    (y > 0).tril(-1); y + torch.outer(t[:, 0], t[0]); F.celu(y, 2.0); F.selu(y); F.prelu(y, t[0]); F.prelu(y, t[0, :1])
    F.softsign(y); F.tanhshrink(y); F.softshrink(y); F.hardshrink(y, 1.5); y.abs().log10(); y.logit(0.1); y.frac()
    torch.logaddexp(y, t); torch.logaddexp(y / 0, y / 0); F.softmin(y, -1); torch.count_nonzero(y.relu(), 0)
    F.dropout(y, 0.5, training=False)
"""


@pytest.mark.parametrize("expression", [x.strip() for x in EXPRESSIONS.strip().replace("\n", ";").split(";")])
def test_function_is_pytorchs(expression):
    torch.manual_seed(0)
    a, b, t = torch.randn(6, 4), torch.randn(4, 9), torch.rand(6, 9)
    want = eval(expression, {"torch": torch, "F": F, "y": a @ b, "t": t})
    text = epifuse.fuse(f"def f(accum, t):\n    y = accum\n    return {expression}")
    function = epifuse.fuse(eval(f"lambda accum, t: (lambda y: {expression})(accum)", {"torch": torch, "F": F}))
    for got in (text(a, b, t), text.reference(a, b, t), function(a, b, t)):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("accum[0].tril()", "needs two dims"),
        ("accum.norm('nuc')", "fro"),
        ("F.mse_loss(accum, 1, reduction='batchmean')", "mean"),
        ("F.prelu(accum, accum[:, 0])", "one slope"),
        ("F.dropout(accum, 2.0)", "between 0 and 1"),
    ],
)
def test_misuse_is_named(expression, message):
    with pytest.raises(epifuse.ProgramError, match=message):
        epifuse.fuse(f"def f(accum): return {expression}")(torch.ones(2, 3), torch.ones(3, 4))
