"""Finds NVRTC and CUTLASS's headers in NVIDIA's wheels, without importing or loading anything."""

import os
import sys

from epifuse import _core

WHEEL_FOLDERS = {
    "nvidia/cu13/lib": _core.add_nvrtc_folder,
    "nvidia/cuda_nvrtc/lib": _core.add_nvrtc_folder,  # CUDA 12
    "cutlass_library/source/include": _core.add_cutlass_folder,
}


def register() -> None:
    for wheel, add_folder in WHEEL_FOLDERS.items():
        for entry in sys.path:
            folder = os.path.abspath(os.path.join(entry, wheel))
            if os.path.isdir(folder):
                add_folder(os.fsencode(folder))
