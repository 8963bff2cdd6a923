"""A differential fuzzer for `torch.compile(backend="epifuse")`. From tests/fuzz: `python -m torch_fuzzer --help`.

`generate` makes a seeded model from `templates`, `runs` runs it, `oracle` compares its results with those of eager
mode, plain Inductor and the `routes` that rounding may take, and `shrink` cuts a failure to a few lines.
"""
