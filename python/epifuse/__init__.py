"""Fuses whatever follows a matrix product into the product's own kernel.

Importing this package imports no framework.
"""

from epifuse import _core, _wheels, ops
from epifuse._errors import DeviceError, Error, OperandError, ProgramError
from epifuse._fuse import Fused, fuse

__all__ = ["DeviceError", "Error", "Fused", "OperandError", "ProgramError", "fuse", "ops"]
__version__ = _core.VERSION

_wheels.register()
