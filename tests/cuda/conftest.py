"""These tests need an NVIDIA GPU. With TRITON_INTERPRET=1, most run on the CPU instead, slowly."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import stand_ins
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("deepseek", "families")]  # for their checkpoints


@pytest.fixture
def triton_runs(monkeypatch):
    """The device that kernels' tensors are on."""
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if INTERPRETED:
        stand_ins.interpret(monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("there is no NVIDIA GPU, and TRITON_INTERPRET=1 is not set")
    return torch.device("cpu" if INTERPRETED else "cuda")


@pytest.fixture
def gpu(triton_runs):
    if INTERPRETED:
        pytest.skip("this needs a real GPU, or would take Triton's interpreter too long")
