"""Tells one epifuse from another in the keys of PyTorch's caches, which outlast an upgrade."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

import epifuse


@functools.cache
def source_digest() -> str:
    sources = sorted(Path(__file__).resolve().parent.rglob("*.py"))
    return hashlib.sha256(b"".join([epifuse.__version__.encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]
