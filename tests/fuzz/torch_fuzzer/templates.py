"""What models are made of. A template is one or more statements, of which the last gives its value.

`{v}` is the value that is worked on, and `{a}` to `{e}` are new names. Each other field is drawn by the method of that
name in `generate.Fields`, once for a template; a digit after the name draws it again. A template that PyTorch refuses
for the values drawn is dropped. The number before a family is its weight.
"""

import itertools


def _families(*weighted):
    return [(weight, [line.strip() for line in text.strip().splitlines()]) for weight, text in weighted]


# Here `{v}` is a left operand, [..., K].
PRODUCTS = _families(
    (
        10,
        """
        {v} @ {kn}
        {v} @ {nk}.t()
        F.linear({v}, {nk})
        F.linear({v}, {nk}, {bias})
        torch.matmul({v}, {kn}) + {bias}
        torch.mm({v}, {kn})
        torch.einsum("...k,nk->...n", {v}, {nk})
        """,
    ),
    (
        3,
        """
        torch.addmm({addend}, {v}, {kn}, alpha={factor}, beta={factor2})
        torch.addmm({addend}, {v}, {kn}, beta=0)
        torch.bmm({v}, {bkn})
        {v} @ {bkn}
        torch.baddbmm({addend}, {v}, {bkn}, alpha={factor}, beta={factor2})
        torch.addbmm({bias}, {v}, {bkn})
        torch.tensordot({v}, {kn}, 1)
        {v} @ {kn}[:, 0]
        {v} @ {v}.mT
        {v}.mT @ {v}
        ({nk} @ {v}.mT).mT
        """,
    ),
    (
        4,
        """
        {a} = F.linear({v}, {nk}); {b} = F.linear({v}, {nk2}); F.silu({a}) * {b}
        {a} = {v} @ {kn}; {b} = {v} @ {kn2}; F.gelu({a}, approximate="tanh") * {b}
        {a} = F.linear({v}, {nk}, {bias}); {b} = F.linear({v}, {nk2}); {c} = F.linear({v}, {nk3}); {a} * {factor}
        {a} = {v} @ {kn}; {b} = {v} @ {kn2}; torch.cat([{a}, {b}], {dim})
        {a} = {v} @ {kn}; {b} = {left} @ {kn2}; {a} + {b}
        {a} = {v} @ {kn}; {b} = {left} @ {kn2}; torch.sub({a}, {b}, alpha={factor})
        {a} = F.linear({v}, {nk}); {b} = {v} @ {down}; {c} = {b} @ {up}; {a} + {c} * {factor}
        {a} = {v} @ {kn}; {b} = {v}.float() @ {wide_down}; {c} = {b} @ {wide_up}; ({a} + {c} * {factor}).to({type})
        {a} = torch.cat([{v}, {left}], -1); {a} @ {doubled_kn}
        {a} = torch.cat([{v}, {left}.relu()], -1); {a} @ {doubled_kn} + {bias}
        {a} = torch.cat([{v}, {wide_left}], -1); {a}.to({type}) @ {doubled_kn}
        """,
    ),
)

# The pass moves the work that follows these to each product.
JOINED_PRODUCTS = _families(
    (
        1,
        """
        {a} = {v} @ {kn}; {b} = {left} @ {kn2}; torch.cat([{a}, {b}], {dim})
        {a} = {v} @ {kn}; {b} = {left}[..., 1:, :] @ {kn2}; torch.cat([{a}.relu(), {b}], -2)
        """,
    )
)

# Weights, [N, K], from narrow codes: `{a}` is the codes, and `{b}` the weight.
_DECODINGS = """
    {a} = {int8_codes}.to({type}); {b} = {a} * {feature_scales}
    {a} = {int8_codes}.unflatten(1, (-1, 8)); {b} = (({a} - {zeros}) * {wide_scales}).flatten(1).to({type})
    {a} = {fp8_codes}.float(); {b} = ({a} * {feature_scales}).to({type})
    {a} = torch.stack([{bytes} & 15, {bytes} >> 4], -1).flatten(1); {b} = ({a}.to({type}) - 8) * {feature_scales}
    {a} = torch.stack([{bytes} >> 4, {bytes} & 15], -1).flatten(1); {b} = {table}[{a}.long()] / {divisor}
    {a} = torch.cat([{bytes} & 15, {bytes} >> 4], 1); {b} = {a} * {scales}.repeat_interleave(8, 2).flatten(1)
    {a} = {bytes}.view(int8); {b} = torch.stack([{a} << 4 >> 4, {a} >> 4], -1).flatten(1).to({type})
    {a} = {words}[..., None] >> {shifts} & 15; {b} = (({a}.to({type}) - {zeros}) * {scales}).flatten(1)
    {a} = {words}[..., None] >> {shifts} & 15; {b} = torch.ldexp({table}[{a}], {zeros}).flatten(1).to({type})
    {a} = {bytes}.repeat(1, 2); {a}[:, 0::2] = {bytes} & 15; {a}[:, 1::2] = {bytes} >> 4; {b} = {a} * {feature_scales}
    """
_USES_OF_A_WEIGHT = """
    F.linear({v}, {b})
    F.linear({v}, {b}, {bias})
    {c} = F.linear({v}, {b}); {d} = F.linear({v}, {int8_codes2}.to({type})) * {bias}; F.silu({c}) * {d}
    {c} = {v} @ {b}.t(); {d} = {v} @ {down}; {c} + {d} @ {up}
    {c} = F.linear({v}, {b}); {c} + {b}.sum(1)
    {c} = F.linear({v}, {b}); {c} @ {b}
    """
DECODED_PRODUCTS = _families(
    (1, "F.linear({v}, {int8_codes}.to({type})) * {bias} \n ({v} @ {int8_codes}.t().to({type})) * {bias} + {bias2}"),
    (6, "\n".join(f"{x};{y[3:]}" for x in _DECODINGS.splitlines()[1:-1] for y in _USES_OF_A_WEIGHT.splitlines()[1:-1])),
)

# What real models put around their matmuls. Here too `{v}` is a left operand.
_NORMS = [
    "{b} = {a}.float(); {c} = {row_n} * ({b} * ({b}.pow(2).mean(-1, keepdim=True) + {eps}).rsqrt()).to({type})",
    "{b} = {a}.float(); {c} = ({b} * ({b}.pow(2).mean(-1, keepdim=True) + {eps}).rsqrt() * (1 + {row_n})).to({type})",
    "{c} = F.rms_norm({a}, {a}.shape[-1:], {row_n}, {eps})",
]
_AFTER_A_NORM = ["{c} @ {deep}", "(F.silu({c} @ {deep}) * ({c} @ {deep2})) @ {deep3}.t()", "({c} @ {deep}).sum() + {c}"]
_LAYER_NORMS = [
    "{c} = F.layer_norm({a}, {a}.shape[-1:], {row_n}, {row_n2}, {eps})",
    "{c} = F.layer_norm({a} + {number}, {a}.shape[-1:]) * (1 + {row_n}) + {row_n2}",
    "{c} = F.layer_norm({a} + {number}, {a}.shape[-1:], {row_n})",
]
WIDE_LAYER_NORMS = [(1, [f"{{a}} = {{v}} @ {{wide}}; {norm}; {x}" for norm in _LAYER_NORMS for x in _AFTER_A_NORM])]
_MASKS = ["{c}[:, None] >= {c}", "{c}[:, None] >= 0", "{c}[:, None] + 1 >= {c}", "({c}[:, None] >= {c}) | ({c} == 2)"]
LAYERS = [
    (6, [f"{{a}} = {{v}} @ {{kn}}; {norm}; {after}" for norm in _NORMS for after in _AFTER_A_NORM]),
    (
        2,
        [
            "{a} = ({v} @ {kn}).float().view(1, -1, 2, 8).transpose(1, 2); {b} = {a}.repeat_interleave(2, 1); "
            "{c} = torch.arange({a}.shape[2], device={a}.device); {d} = torch.cat([{a}, -{a}], 1); "
            f"F.scaled_dot_product_attention({{d}}, {{b}}, {{b}}, {mask}, scale=2**-12)"
            for mask in _MASKS
        ],
    ),
    *_families(
        (
            5,
            """
            {a} = ({v} * {number}) @ {kn}; {b} = ({v} * {number}) @ {kn2}; {a} * {b}
            {a} = ({v} * {number}) @ {kn}; {b} = ({v} * {number2}) @ {kn2}; {a} * {b}
            {a} = ({v}.float() * {factor}) @ {wide_down}; {b} = {a} @ {wide_up}; {b}.to({type})
            {a} = {v}.mT.contiguous().mT.float(); {a} @ {wide_down}
            {a} = {v} @ {kn}; {cache}.index_copy_(-2, {places}, {a}); {cache} * 2
            {a} = {v} @ {kn}; {cache}[..., {places} - {cache}.shape[-2], :] = {a}.relu(); {cache}.sum(-2)
            {a} = {v} @ {kn}; {b} = {cache} + 1; {cache}.index_copy_(-2, {places}, {a}); {b} * {cache}
            {a} = F.conv1d({v}[..., :3, :], {patch}, {bias}, stride=4); {a}.mT @ {deep}
            {a} = F.conv1d({v}[None, :3], {patch}, stride={group}); {a}.mT @ {deep}
            """,
        )
    ),
]

# These need no left operand.
QUANTIZED_PRODUCTS = _families(
    (
        1,
        """
        torch._int_mm({int8_rows}, {int8_columns}.t())
        {a} = torch._int_mm({int8_rows}, {int8_columns}.t()); {a} * {scale}
        torch._scaled_mm({fp8_rows}, {fp8_columns}.t(), {scale}, {scale2}, out_dtype={float_type})
        """,
    )
)

# Here `{v}` is tokens, [m, K]. A layer of experts takes one line of each part. They give the sorted ids `{a}`, their
# order `{b}`, the offsets `{c}`, each row's token `{d}`, the rows `{f}`, and their products `{g}`.
_ROUTINGS = """
    {a} = {chosen}.flatten().sort(stable=True).values; {b} = {chosen}.flatten().argsort(stable=True)
    {h} = {chosen}.flatten(); {b} = {h}.argsort(stable=True); {a} = {h}[{b}]
    {a} = {chosen}.flatten().sort(stable=True).values; {b} = {chosen}.flatten().argsort(stable=True).argsort()
    {a} = {chosen}.flatten().sort(stable=True).values; {b} = {any_slots}
    """
_OFFSETS = "{c} = torch.histc({a}.float(), 4, 0, 3).cumsum(0, dtype=int32)"
_TOKENS = """
    {d} = {b} // {top_k}
    {d} = torch.div({b}.int(), {top_k}, rounding_mode="trunc").long()
    {d} = torch.arange(len({v}), device={v}.device).repeat_interleave({top_k})[{b}]
    {d} = {b} // ({top_k} + 1)
    {d} = {b} % len({v})
    """
_ROWS = """
    {f} = {v}[{d}]
    {f} = {v}.gather(0, {d}[:, None].expand(-1, {v}.shape[1]))
    {f} = {v}[{d}].masked_fill(({a} >= {whole})[:, None], 0)
    {f} = {v}[{d}].masked_fill(({a} >= 4)[:, None], 0)
    {i} = {v}[{d}]; {f} = {i} - {i}.amax({dim}, keepdim=True)
    {f} = {v}[{d}].relu() * {row}
    """
_GROUPED = """
    {g} = torch._grouped_mm({f}, {experts}, {c})
    {g} = torch._grouped_mm({f}, {experts}.mT, {c}) + {experts_bias}[{a}]
    {g} = torch._grouped_mm({f}, {experts}.mT, {c}).relu() * torch._grouped_mm({f}, {experts2}.mT, {c})
    {j} = torch._grouped_mm({f}, {experts}, {c}); {g} = ({j}[:, ::2].relu() * {j}[:, 1::2]).repeat(1, 2)
    """
_COMBINES = """
    torch.zeros_like({v}).index_add(0, {d}, {g})
    {twin}.index_add(0, {d}, {g}, alpha={factor})
    {twin}.scatter_add(0, {d}[:, None].expand_as({g}), {g})
    torch.zeros_like({v}).index_put(({d},), {g}, accumulate=True)
    torch.zeros_like({g}).index_add(0, {b}, {g}).unflatten(0, (-1, {top_k})).sum(1)
    {g}[{b}.argsort(stable=True)].unflatten(0, (-1, {top_k})).sum(1)
    torch.zeros_like({g}).index_copy(0, {b}.argsort(stable=True), {g}).unflatten(0, (-1, {top_k})).sum(1)
    """
_LAYER = _families(*((1, part) for part in (_ROUTINGS, _OFFSETS, _TOKENS, _ROWS, _GROUPED, _COMBINES)))
EXPERTS = [(1, list(map("; ".join, itertools.product(*(lines for _, lines in _LAYER)))))]

_ARITHMETIC = """
    {v} + {other}
    {v} * {other}
    {other} - {v}
    {v} + {mixed}
    {v} * {mixed}
    torch.add({v}, {mixed}, alpha={whole})
    torch.sub({v}, {integers}, alpha={whole})
    torch.add({integers}, {v}, alpha={whole})
    torch.rsub({v}, {mixed}, alpha={whole})
    torch.maximum({v}, {mixed})
    torch.minimum({v}, {other})
    torch.where({mask}, {v}, {mixed})
    {v} * {number}
    {v} + {number}
    {v} / {divisor}
    -{v}
    {v}.abs()
    {v} * {v}
    """

_COMPARISONS = """
    {v} {compare} {number}
    {v} {compare} {mixed}
    {v} {compare} {near}
    {v} {compare} {other}
    """

_VIEWS = """
    {v}.mT
    {v}.mT.contiguous()
    {v}.unflatten(-1, (-1, {group}))
    {v}.unflatten(-1, (-1, {group})).transpose(-2, -3)
    {v}.flatten(-2)
    {v}.reshape(-1, {v}.shape[-1])
    {v}[..., ::2]
    {v}[..., 1::2]
    {v}[..., {group}:]
    {v}[..., :{group}]
    {v}[1:]
    {v}[-1]
    {v}[None]
    {v}.chunk(2, -1)[1]
    {v}.diagonal(0, -2, -1)
    {v}.expand(2, *{v}.shape)
    {v}.clone()
    {v}.flip({dim})
    F.pad({v}, (0, 3))
    """

_PICKS = """
    {v}[{any_rows}]
    {v}[{rows}]
    {v}[{rows}].float().sum(0)
    {v}[{every_row}.flip(0) - {v}.shape[0]]
    {v}.index_select(0, {any_rows})
    {v}.mT[{rows}]
    {v}.roll(1, {dim})
    {v}.argmax(keepdim=True)
    """

_CATS = """
    torch.cat([{v}, {part}], {dim})
    torch.cat([{part}, {v}], {dim})
    {a} = torch.cat([{part}, {v}], {dim}); {a} * {number}
    {a} = torch.cat([{v}, {part}], {dim}); {a} + {number}
    {a} = torch.cat([{v}, {part}, {part2}], {dim}); {a}.sum({dim})
    {a} = torch.cat([{part}, {v}], {dim}); {a}.amax({dim})
    torch.cat([{v}, {v}], {dim})
    torch.stack([{v}, {twin}], {dim})
    """

_WRITES = """
    {v}[{rows}] = {whole}; {v}
    {v}[..., ::2] = {whole}; {v}
    {v}.mul_({whole}); {v}
    {v}.masked_fill_({mask}, 1); {v}
    {buffer}.copy_({v}); {v}
    {buffer}.add_({v}); {buffer} * {v}
    {a} = {v} + {buffer}; {buffer}.zero_(); {a}
    {buffer}[{rows}] = {v}[{rows}]; {v}
    {operand}.mul_(2); {v} + 1
    {a} = {v}.clone(); {a}[{rows}] = {whole}; {a}
    {a} = torch.cat([{v}, {twin}]); {a}[{rows}] = {whole}; {v}
    {a} = {v}.relu(); {b} = torch.cat([{a}, {twin}]); {b}[{rows}] = {whole}; {a} @ {kn}
    {a} = {v} * 2; {b} = torch.cat([{twin}, {a}], {dim}); {b}.index_fill_(0, {rows}, 5); {a}.cumsum(0)
    {a} = {v} + 1; {b} = torch.cat([{a}, {twin}], {dim}); {b}[{rows}] = {whole}; {a}.cumsum(-1)
    """

# A size in an expression that holds at the first call's size, and not at all.
SIZES = _families(
    (
        1,
        """
        {v} / max(1, {size} // 64)
        {v} * min({size}, 100)
        {v} + {size} % 7
        {v} * max({size} - 64, 3)
        {v} * ({size} // 64)
        {v} / {size}
        {v} * {size} ** -0.5
        {v} - (70 - {size}) // 3
        {v} + (30 - {size}) % 11
        {v} {compare} {size} - 25
        {v} * ({size} / 3)
        {v} + torch.arange({v}.shape[0], device={v}.device)[:, None] // max(1, {size} // 32)
        {v}[: {size} // 2]
        {v}.mean(0)
        """,
    )
)

OF_FLOATS = _families(
    (10, _ARITHMETIC),
    (
        3,
        """
        {v} / {nonzero}
        {v} * {scalar}
        {v} + {scalar}
        {v}.clamp(-{whole}, {whole2})
        {v}.clamp(min={scalar})
        {v}.masked_fill({mask}, {filler})
        torch.addcmul({v}, {other}, {mixed}, value={factor})
        torch.lerp({v}, {twin}, 0.25)
        {v} ** {exponent}
        {v}.nan_to_num(1.0, 2.0, -2.0)
        {v}.tril()
        """,
    ),
    (
        7,
        """
        {v}.relu()
        F.gelu({v})
        F.gelu({v}, approximate="tanh")
        F.silu({v})
        {v}.sigmoid()
        {v}.tanh()
        {v}.exp()
        {v}.erf()
        {v}.sin()
        {v}.log()
        {v}.abs().log1p()
        {v}.abs().sqrt()
        ({v} * {v} + 1).rsqrt()
        F.softplus({v})
        F.leaky_relu({v}, 0.1)
        F.elu({v})
        F.hardswish({v})
        F.mish({v})
        F.glu({v})
        {a} = {v}.chunk(2, -1)[0]; {b} = {v}.chunk(2, -1)[1]; F.silu({a}) * {b}
        {a} = torch.cat([-{v}.chunk(2, -1)[1], {v}.chunk(2, -1)[0]], -1); {v} * {other} + {a} * {other2}
        """,
    ),
    # Activations by hand, and functions that are nearly they.
    (
        7,
        """
        0.5 * {v} * (1 + torch.erf({v} * (0.7071067811865476 * {nearly_one})))
        0.5 * {v} * (1 + torch.tanh(0.7978845608028654 * ({v} + 0.044715 * {nearly_one} * {v} ** 3)))
        {v} * 0.5 * ({nearly_one} + torch.erf({v} / 1.4142135623730951))
        {v} * torch.sigmoid({v} * {nearly_one})
        {v} * torch.sigmoid(1.702 * {v})
        {v} / ({nearly_one} + torch.exp(-{v}))
        1 / (1 + torch.exp(-{v} * {nearly_one}))
        {a} = {activation}({v}); {a} + {tiny}
        {a} = {activation}({v}); {a} * {nearly_one}
        {a} = {activation}({v} + {tiny}); {a}
        {a} = {activation}({v}); {cap} * torch.tanh({a} / {cap})
        {a} = {activation}({v}); {a}.clamp(max={cap})
        """,
    ),
    (
        4,
        """
        ({v} / {divisor}).floor()
        ({v} / {divisor}).ceil()
        ({v} / {divisor}).trunc()
        ({v} / {divisor}).round()
        ({v} / {nonzero}).floor()
        {v} // {divisor}
        {v} % {divisor}
        torch.fmod({v}, {divisor})
        torch.div({v}, {nonzero}, rounding_mode="floor")
        {v}.sign()
        """,
    ),
    # A float beyond int64, or NaN, has no defined integer.
    (
        7,
        """
        {v}.to({float_type})
        {v}.float()
        {v}.to({float_type}).to({type})
        {v}.to({fp8_type})
        ({v} * {number}).to({fp8_type}).to({float_type})
        {v}.clamp(-448, 448).to(float8_e4m3fn).float()
        ({v} * {number}).to(float8_e5m2).view(uint8)
        {v}.nan_to_num().round().clamp(-8, 7).to({integer_type})
        {v}.nan_to_num().clamp(-100, 100).to({integer_type})
        {v}.float().nan_to_num().clamp(-1e6, 1e6).to(int32)
        {v}.bool()
        """,
    ),
    (3, _COMPARISONS),
    # Each of these sees it if a value has two sets of bits.
    (
        6,
        """
        {v}.isinf()
        {v}.isnan()
        {v}.isfinite().all({dim})
        {v} == {v}.amax({dim}, keepdim=True)
        {a} = {v} * {number}; ({a} == {a}.amax({dim}, keepdim=True)).any({dim})
        {a} = {v} * {number}; {a} - {a}.amax({dim}, keepdim=True)
        {a} = {v}.tanh(); {b} = {a}.sort({dim}).values; {a} >= {b}.narrow({dim}, 0, 1)
        {a} = {v} * {number}; {b} = {a}.max({dim}, keepdim=True).values; ({a} <= {b}).all({dim})
        {a} = {v} / {divisor}; {b} = {a}[{every_row}]; {a} == {b}
        {a} = {v}.float() / 0.05; {a}.logsumexp(-1) - {a}.amax(-1)
        {a} = {v}.float() * {sharp}; ({a}.exp().sum(-1).log() - {a}[..., 0]).mean()
        {a} = {v}.float() * {sharp}; {a}.exp() / {a}.exp().sum(-1, keepdim=True)
        """,
    ),
    (
        7,
        """
        {v}.sum({dim})
        {v}.sum({dim}, keepdim=True, dtype=float32)
        {v}.sum()
        {v}.mean({dim}, keepdim=True)
        {v}.mean()
        {v}.amax({dim})
        {v}.amin({dim}, keepdim=True)
        {v}.abs().amax()
        {v}.max({dim}).values
        {v}.argmax({dim})
        {v}.var({dim})
        {v}.norm(dim={dim})
        {v}.cumsum({dim})
        {v} - {v}.mean({dim}, keepdim=True)
        {v}.unflatten(-1, (-1, {group})).sum(-1)
        {a} = {v}.abs().amax({dim}, keepdim=True).clamp(min=0.01); ({v} / {a} * 400).to(float8_e4m3fn)
        """,
    ),
    (
        8,
        """
        {v}.softmax({dim})
        {v}.log_softmax(-1)
        {v}.logsumexp({dim})
        {v}.masked_fill({mask}, -torch.inf).softmax(-1)
        {v}.masked_fill({mask}, -torch.inf).logsumexp(-1)
        F.cross_entropy({v}.flatten(0, -2), {labels}, reduction={reduction})
        F.cross_entropy({v}.float().flatten(0, -2), {labels}, reduction={reduction})
        F.cross_entropy({v}.flatten(0, -2), {labels}, ignore_index=1, label_smoothing={smoothing})
        F.nll_loss({v}.flatten(0, -2).log_softmax(-1), {labels}, reduction={reduction})
        {v}.flatten(0, -2).log_softmax(-1).gather(-1, {labels}[:, None])
        F.layer_norm({v}, {v}.shape[-1:], {row}, {row2})
        F.rms_norm({v}, {v}.shape[-1:], {row}, 1e-6)
        {a} = {v}.unflatten(-1, (-1, {group})); F.layer_norm({a}, {a}.shape[-1:])
        {a} = {v}.float(); {b} = {a} * ({a}.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(); {b}.to({type}) * {row}
        F.normalize({v}, dim=-1)
        F.mse_loss({v}, {twin})
        """,
    ),
    # A dropout's result and gradient here are those of `2 * v`, whatever the mask, if both passes have the same one.
    (
        4,
        """
        {a} = {v}.nan_to_num().clamp(-1e4, 1e4); {b} = F.dropout({a}, 0.5); torch.where({b} != 0, {b}, {a} * 2)
        {v}.argmin({dim}, keepdim=True)
        {v}.float().argmax()
        {v}.min({dim}).indices
        {a} = {v}.max({dim}, keepdim=True).indices; {v}.gather({dim}, {a})
        """,
    ),
    (6, _VIEWS),
    (4, _PICKS),
    (7, _CATS),
    (6, _WRITES),
)

OF_INTEGERS = _families(
    (4, _ARITHMETIC),
    (
        8,
        """
        {v} & 15
        {v} | {integers}
        {v} ^ {integers}
        {v} >> 2
        {v} << 3
        ~{v}
        {v} * {integers}
        {v} * 100
        {v} // {whole}
        {v} % -{whole}
        {v} // {divisors}
        {v} % {divisors}
        torch.fmod({v}, {divisors})
        torch.div({v}, {divisors}, rounding_mode="trunc")
        {v}.to({integer_type})
        {v}.to({float_type})
        {v}.sum({dim})
        {v}.amax({dim})
        {v}.clamp(1, 100)
        """,
    ),
    (2, _COMPARISONS),
    (1, _VIEWS),
    (1, _CATS),
    (1, _WRITES),
)

OF_MASKS = _families(
    (
        8,
        """
        ~{v}
        {v} & {mask}
        {v} ^ {mask}
        {v} + {mask}
        {v} * {mixed}
        torch.where({v}, {mixed}, {mixed2})
        torch.where({v}, {mixed}, {number})
        {v}.to({float_type})
        {v}.to({integer_type})
        {v}.sum({dim})
        {v}.any({dim})
        {v}.all()
        """,
    ),
    (1, _VIEWS),
    (1, _CATS),
)

OF_FP8 = _families((1, "{v}.to({float_type}) \n {v}.view(uint8) \n {v}.mT"))

# Here `{v}` has rows of length 1, and `{paired}` is close to it. The gradient is a small difference of large terms.
CONTRASTIVE = _families(
    (
        1,
        """
        {a} = {v} @ {paired}.t(); {b} = {a}.float() / 0.05; ({b}.exp().sum(1).log() - {b}.diagonal()).mean()
        {a} = {v} @ {paired}.t(); {b} = ({a} * 19.3).float(); ({b}.exp().sum(1).log() - {b}.diagonal()).mean()
        {a} = {v} @ {paired}.t(); {b} = {a}.float() * 20; ({b}.logsumexp({dim}) - {b}.diagonal()).sum()
        {a} = {v} @ {paired}.t() * 14.3; F.cross_entropy({a}, torch.arange(len({a}), device={a}.device))
        """,
    )
)

# Here `{v}` is a product in training. A loss head is one of these, and then one of the losses.
LOGITS = _families(
    (
        1,
        """
        {v}
        {v}.float()
        {v}.float() * {number}
        {v} / {divisor}
        {a} = {v}.float(); {cap} * torch.tanh({a} / {cap})
        ({v} + {row}).float()
        {v}[..., :-1, :].float()
        {v}.float().masked_fill({row} > 1, {filler})
        """,
    )
)

LOSSES = _families(
    (
        1,
        """
        F.cross_entropy({v}.flatten(0, -2), {labels}, reduction={reduction})
        F.cross_entropy({v}.flatten(0, -2), {labels}, ignore_index=1, label_smoothing={smoothing})
        F.cross_entropy({v}.flatten(0, -2), {labels}, {row}.detach().sigmoid(), label_smoothing={smoothing})
        F.cross_entropy({v}.float().flatten(0, -2), {labels}, ignore_index=1) * {loss_scale}
        F.nll_loss({v}.flatten(0, -2).log_softmax(-1), {labels}, reduction={reduction})
        {a} = {v}.flatten(0, -2); {a}.logsumexp(-1) * {nearly_one} - {a}.gather(-1, {labels}[:, None])[:, 0]
        {a} = {v}.flatten(0, -2).log_softmax(-1); {a}.gather(-1, {labels}[:, None])[:, 0] + {a}.mean(-1) * {factor}
        {a} = F.cross_entropy({v}.flatten(0, -2), {labels}, reduction="none"); {b} = {v}.detach(); {a} * {number}
        """,
    )
)
