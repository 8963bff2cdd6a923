"""Turns a Python function into program text, by running it once on stand-ins.

A tensor's stand-in notes each operation as a step. Whatever the function reads from outside (arguments, globals, cells,
attributes) is noted too, and becomes a generated function that fetches the program's operands and checks that the rest
is as it was. When that check fails, the function is recorded again.
"""

from epifuse._record.function import Function, Variant

__all__ = ["Function", "Variant"]
