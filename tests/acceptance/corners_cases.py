"""Programs far from the mainstream, which cut the product finely or take a pass through memory."""

from spec import INF, Call, M, N, Program, bf16, boolean, e4m3, f16, f32, gemm, i8, i32, i64, noisy, u8

NORM = "{0} * rsqrt({0}.square().mean(-1, keepdim=True) + 1e-6)"

CASES = [
    # What tiles cannot express.
    Program("uneven_reshape_then_permute", "return relu(accum).view(-1, 25).T", gemm()),
    Program(
        "uneven_reshape_then_slice_and_reduce",
        "y = accum.view(82, 32, 25)\nreturn y[3:, 1::3, :7], y.sum(1), y.amax((0, 2))",
        gemm(),
        [f16, f32, f32],
    ),
    Program(
        "cat_with_an_input",
        "return torch.cat([x, relu(accum), x * 2], -1) + v, torch.cat([token, accum], 0)",
        gemm(x=f16(M, 5), v=f16(N + 10), token=f16(1, N)),
    ),
    Program(
        "product_broadcast_to_a_larger_shape",
        "return accum[:, None] + x[:3], accum[..., None] * v, (accum[None] * x[:, None]).sum(0).float()",
        gemm(f16, 70, 40, x=f16(6, 40), v=f16(9)),
        [f16, f16, f32],
    ),
    Program(
        "softmax_denominators_far_from_zero",
        "y = accum * 64 + x\nreturn exp(y - y.amax(-1, keepdim=True)).sum(-1), exp(y - y.amax()).sum()",
        gemm(f16, 70, 776, x=f32(70, 1, data=[2.0**22, -(2.0**22), 0])),
        [f32, f32],
    ),
    Program(
        "softmax_denominators_with_infinities",
        "y = accum + x\nreturn exp(y - y.amax(-1, keepdim=True)).sum(-1)",
        gemm(f16, 70, 300, x=f32(70, 300, data=[-INF] * 580 + [0] * 400 + [INF] + [0] * 900)),
        [f32],
    ),
    Program("softmax_down_the_columns", "return torch.softmax(accum.T, -1)", noisy(f16, 100, 72)),
    Program(
        "outer_product_of_each_row",
        "return accum[:, :, None] * accum[:, None, :]",
        [gemm(bf16, 70, 3), gemm(bf16, 70, 20)],
    ),
    Program(
        "seventeen_shifted_slices_and_the_product",
        "return " + " + ".join(f"accum[:, {i}:{i + 64}]" for i in range(1, 17)) + ", accum",
        gemm(f16, 70, 80, 8),
    ),
    Program(
        "sum_of_many_stacked_slices_after_the_product",
        "return accum, torch.stack(accum.chunk(20, -1), -1).sum(-1)",
        gemm(f16, 70, 320),
        [f16, f32],
    ),
    Program(
        "norm_beside_a_maximum_over_segments",
        "q, k, v = accum.view(-1, 3, 2, 128).unbind(1)\n"
        f"return {NORM.format('q')}, accum, torch.stack([q, k, v], -1).amax(-1)",
        noisy(f16, 70, 768),
        [f16, f16, f32],
    ),
    Program(
        "softmax_of_a_swiglu_too_wide_for_a_tile",
        "g, u = accum.chunk(2, -1)\nreturn torch.softmax(silu(g) * u, -1)",
        noisy(f16, 70, 400),
    ),
    # Reductions.
    Program(
        "reductions_of_inputs_feed_the_elements",
        "c = x - x.mean(-1, keepdim=True)\nreturn accum * rsqrt(c.square().mean(-1, keepdim=True) + 1) + w.amax(0)",
        noisy(x=f16(M, 1000, data="normal"), w=f16(7, N)),
    ),
    Program(
        "outputs_that_ignore_the_product",
        "return x.T, x.sum(0), torch.arange(5) * 2, torch.cat([x, x + 1])[3::2]",
        gemm(x=f16(9, 11)),
        [f16, f32, i64, f16],
    ),
    Program(
        "mean_loss",
        "picked = torch.where(torch.arange(accum.shape[1]) == label[:, None], accum, 0.0).sum(-1)\n"
        "loss = (accum.logsumexp(-1) - picked) * (label >= 0)\n"
        "return loss.sum() / (label >= 0).sum(), loss, (loss - loss.mean()).square().mean()",
        noisy(label=i64(M)),
        [f32, f32, f32],
    ),
    Program(
        "reductions_of_bools_and_integers",
        "p = accum > 9\nq = accum.to(torch.int8)\n"
        "return p.sum(0), p.amax(1), p.amin(), q.amin(0), q.view(-1, 41, 8).amax(-1), (q * x).sum(-1), x.amax(1)",
        gemm(i8, M, N, 80, x=u8(M, N)),
        [i64, boolean, boolean, i8, i8, i64, u8],
    ),
    Program(
        "each_set_of_dims_of_a_batch",
        "return accum.sum(0), accum.amax(1), accum.sum((0, 1)), accum.amin((0, 2)), accum.sum((1, 2))",
        [Call(f16(3, 70, 24), f16(3, 24, 40)), Call(f16(3, 20, 24), f16(24, 40))],
        [f32] * 5,
    ),
    Program(
        "reductions_of_group_results",
        "s = accum.view(accum.shape[0], -1, 24).abs().amax(-1)\nreturn s.sum(0), s.sum(1), s.amin(), s.T",
        gemm(f16, M, 312),
        [f32] * 4,
    ),
    # Slices.
    Program(
        "slices_of_rows_and_batches",
        "return accum[:, -1], accum[1:, 3:50:2], accum[0].sum(0), accum[::2, :, 5]",
        [Call(f16(3, 70, 24), f16(24, 40)), Call(f16(3, 70, 24), f16(3, 24, 40))],
        [f16, f16, f32, f16],
    ),
    Program(
        "stepped_slices_of_odd_sizes",
        "return accum[:, 0:-1:2] * accum[:, 1::2], accum[:, 2::7], accum[1::3, ::1000]",
        gemm(f16, 71, 101),
    ),
    Program("one_column_gates_the_rest", "return accum[:, 1:] * sigmoid(accum[:, :1])", noisy(f16, 70, 329)),
    Program(
        "interleaved_by_three_four_and_eight",
        "return accum[:, 0::3] * accum[:, 1::3] - accum[:, 2::3], accum[:, 3::4] - accum[:, ::4], "
        "torch.stack(accum.view(-1, 12, 8).unbind(-1)[::-1], -1)",
        Call(f16(70, 24), f16(24, 96)),
    ),
    # Groups.
    Program(
        "norm_then_partial_rope",
        f"x = accum.view(accum.shape[0], -1, 80)\ny = {NORM.format('x')} * w\n"
        "a, b, rest = y.split([16, 16, 48], -1)\nreturn torch.cat([a * c - b * s, b * c + a * s, rest], -1)",
        noisy(f16, 70, 240, w=f16(80), c=f32(70, 1, 16, data="normal"), s=f32(70, 1, 16, data="normal")),
    ),
    Program(
        "nested_groups",
        "x = accum.view(accum.shape[0], -1, 4, 32)\ny = x - x.amax(-1, keepdim=True)\n"
        "z = y.flatten(2)\nreturn z - z.amin(-1, keepdim=True)",
        gemm(f16, 70, 384),
    ),
    Program(
        "groups_of_odd_sizes",
        "x = accum.view(accum.shape[0], -1, w.shape[0]) + w\nreturn x - x.amax(-1, keepdim=True), x.sum(-1)",
        [gemm(f16, 70, size * count, w=f16(size)) for size, count in [(1, 24), (7, 9), (9, 31), (255, 2)]],
        [f16, f32],
    ),
    Program(
        "qkv_with_a_reduction_across_segments",
        "q, k, v = (accum + bias).split([192, 64, 72], -1)\nh = q.view(-1, 3, 64)\n"
        "y = torch.cat([(h - h.amax(-1, keepdim=True)).flatten(1), relu(k), v * 2], -1)\n"
        "return y, y.sum(-1), y.amax(0), y.abs().amax()",
        gemm(bias=f16(N)),
        [f16, f32, f32, f32],
    ),
    # Operands.
    Program(
        "sizes_of_one",
        "y = accum + x\nreturn y - y.amax(-1, keepdim=True), y.sum(0), y.sum(), y.T",
        [gemm(f16, m, n, k, x=f16(m, n)) for m, n, k in [(1, 1, 1), (1, 40, 8), (70, 1, 8)]],
        [f16, f32, f32, f16],
    ),
    Program(
        "sizes_of_zero",
        "return torch.cat([accum, x], -1), accum.sum(0), accum.sum(), accum[:, :0]",
        [gemm(f16, m, n, k, x=f16(m, 3)) for m, n, k in [(0, 8, 8), (5, 0, 8), (5, 8, 0)]],
        [f16, f32, f32, f16],
    ),
    Program(
        "vectors_for_operands",
        "g, u = accum.chunk(2, -1)\nreturn g * u, accum.sum(-1)",
        [Call(bf16(24), bf16(3, 24, 40)), Call(bf16(24), bf16(24, 40))],
        [bf16, f32],
    ),
    Program(
        "strides_of_zero",
        "g, u = (accum + x).chunk(2, -1)\nreturn g - u",
        Call(f16(70, 24, strides=(0, 1)), f16(24, 80, strides=(1, 0)), x=f16(70, 80, strides=(0, 0))),
    ),
    Program(
        "inputs_and_outputs_of_every_type",
        "return "
        + ", ".join(
            f"(accum + x{2 * i} * x{2 * i + 1}).to({kind})"
            for i, kind in enumerate(["float32", "int64", "bfloat16", "float8_e4m3fn"] * 4)
        ),
        gemm(f16, 70, 80, **{f"x{i}": [f32, i8, bf16, i64, boolean, f16, i32][i % 7](70, 80) for i in range(32)}),
        [f32, i64, bf16, e4m3] * 4,
    ),
    Program("one_multiprocessor", "return accum, accum.sum(0)", gemm(), [f16, f32], {"max_sms": 1}),
    # In place.
    Program(
        "in_place_through_views_and_groups",
        "y = (accum + x.T).view(-1, 4, 24)\nreturn (y - y.amax(-1, keepdim=True)).flatten(1).T, y.sum((1, 2))",
        gemm(f16, 72, 96, x=f16(96, 72), out=["x", None]),
        [f16, f32],
    ),
    Program(
        "in_place_beside_other_uses_of_the_input",
        "return accum + x, x * 2, x.square().sum(-1)",
        gemm(x=f16(M, N), out=["x", None, None]),
        [f16, f16, f32],
    ),
    Program(
        "in_place_after_a_pass_through_memory",
        "y = (accum + x).T\nreturn (y - y.amax(-1, keepdim=True)).T",
        gemm(x=f16(M, N), out=["x"]),
    ),
    Program(
        "running_statistics_in_place",
        "return total + accum.sum(0), maximum(peak, accum.abs().amax())",
        gemm(total=f32(N), peak=f32(1), out=["total", "peak"]),
        [f32, f32],
    ),
    Program(
        "running_maxima_of_groups_in_place",
        "return maximum(peak, accum.view(accum.shape[0], -1, 128).amax(-1))",
        gemm(f16, 70, 384, peak=f32(70, 3, scale=30), out=["peak"]),
        [f32],
    ),
]
