"""These tests need an NVIDIA GPU. With TRITON_INTERPRET=1, most run on the CPU instead, slowly."""

import os
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class InterpretedDevice:
    """Stands in for the GPU, with no streams or graphs."""

    location = torch.device("cpu")

    def __init__(self, name):
        pass

    def working(self, purpose, fix):
        return nullcontext()

    def free_bytes(self):
        return 2**23

    def upload(self, tables):
        return torch.tensor(tables, dtype=torch.int32)

    def run(self, launch, key, rows, width):
        result = launch()
        return np.empty((0, 0), np.float32) if result is None else result.numpy()

    def forget_graphs(self):
        pass


@pytest.fixture
def triton_runs(monkeypatch):
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if INTERPRETED:
        monkeypatch.setattr("fourfold.backends.cuda.backend.Device", InterpretedDevice)
    elif not torch.cuda.is_available():
        pytest.skip("there is no NVIDIA GPU, and TRITON_INTERPRET=1 is not set")


@pytest.fixture
def gpu(triton_runs):
    if INTERPRETED:
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic, graphs or GPU memory")
