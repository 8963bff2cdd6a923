"""The bare names that programs use, so that editors and linters know them.

These are only names, which a fused function's recording knows. Each means what it does in PyTorch.
"""

import builtins as _builtins
from typing import Any as _Any

from epifuse._errors import Error as _Error


class _Name:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: _Any, **kwargs: _Any) -> _Any:
        raise _Error(f"{self!r} has a meaning only inside a function that is given to epifuse.fuse")

    def __repr__(self) -> str:
        return f"epifuse.ops.{self.__name__}"


# Arithmetic
add = _Name("add")
sub = _Name("sub")
mul = _Name("mul")
div = _Name("div")
neg = _Name("neg")
pow = _Name("pow")
abs = _Name("abs")
sign = _Name("sign")
square = _Name("square")
sqrt = _Name("sqrt")
rsqrt = _Name("rsqrt")
reciprocal = _Name("reciprocal")
exp = _Name("exp")
exp2 = _Name("exp2")
expm1 = _Name("expm1")
log = _Name("log")
log2 = _Name("log2")
log1p = _Name("log1p")
sin = _Name("sin")
cos = _Name("cos")
erf = _Name("erf")
floor = _Name("floor")
ceil = _Name("ceil")
round = _Name("round")
trunc = _Name("trunc")
maximum = _Name("maximum")
minimum = _Name("minimum")
clamp = _Name("clamp")
where = _Name("where")
masked_fill = _Name("masked_fill")
isnan = _Name("isnan")
isinf = _Name("isinf")
isfinite = _Name("isfinite")
lerp = _Name("lerp")
multiply_add = _Name("multiply_add")
identity = _Name("identity")

# Activations
relu = _Name("relu")
relu6 = _Name("relu6")
leaky_relu = _Name("leaky_relu")
elu = _Name("elu")
gelu = _Name("gelu")
silu = _Name("silu")
sigmoid = _Name("sigmoid")
tanh = _Name("tanh")
softplus = _Name("softplus")
mish = _Name("mish")
hardswish = _Name("hardswish")
hardsigmoid = _Name("hardsigmoid")
hardtanh = _Name("hardtanh")
dropout = _Name("dropout")

# Products
matmul = _Name("matmul")
linear = _Name("linear")
unpack_sparse = _Name("unpack_sparse")

# Positions
arange = _Name("arange")
gather = _Name("gather")

# Reductions
sum = _Name("sum")
mean = _Name("mean")
amax = _Name("amax")
amin = _Name("amin")
max = _Name("max")
min = _Name("min")
argmax = _Name("argmax")
argmin = _Name("argmin")
logsumexp = _Name("logsumexp")
cross_entropy = _Name("cross_entropy")
rms_norm = _Name("rms_norm")
softmax = _Name("softmax")

# Views
permute = _Name("permute")
transpose = _Name("transpose")
reshape = _Name("reshape")
flatten = _Name("flatten")
unflatten = _Name("unflatten")
squeeze = _Name("squeeze")
unsqueeze = _Name("unsqueeze")

# Column groups
chunk = _Name("chunk")
split = _Name("split")
unbind = _Name("unbind")
stack = _Name("stack")
cat = _Name("cat")

# Types
float64 = _Name("float64")
float32 = _Name("float32")
float16 = _Name("float16")
bfloat16 = _Name("bfloat16")
float8_e4m3fn = _Name("float8_e4m3fn")
float8_e5m2 = _Name("float8_e5m2")
int8 = _Name("int8")
uint8 = _Name("uint8")
int16 = _Name("int16")
int32 = _Name("int32")
int64 = _Name("int64")
bool = _Name("bool")

# A star import must not hide Python's own sum, max, bool and their kin from the rest of the user's file.
__all__ = [name for name, value in globals().items() if isinstance(value, _Name) and not hasattr(_builtins, name)]
