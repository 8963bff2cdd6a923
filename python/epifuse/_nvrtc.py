"""Finds NVRTC in NVIDIA's wheels, without importing or loading anything."""

import os
import sys

from epifuse import _core

WHEEL_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")  # CUDA 13 and CUDA 12


def register_wheels() -> None:
    for wheel in WHEEL_FOLDERS:
        for entry in sys.path:
            folder = os.path.abspath(os.path.join(entry, wheel))
            if os.path.isdir(folder):
                _core.add_nvrtc_folder(os.fsencode(folder))
