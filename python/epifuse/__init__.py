"""Fuses the work around a matrix product into the product's own kernel.

Importing this package imports no framework.
"""

import sys as _sys

from epifuse import _core, _fuse, _wheels, ops
from epifuse._errors import DeviceError, Error, OperandError, ProgramError
from epifuse._fuse import Fused, fuse
from epifuse._sparse import pack_sparse

__all__ = ["DeviceError", "Error", "Fused", "OperandError", "ProgramError", "fuse", "ops", "pack_sparse"]
__version__ = _core.VERSION

_wheels.register()
if _sys.modules.get("torch"):  # so that a graph that holds our ops can be loaded
    _fuse.load_pytorch()
