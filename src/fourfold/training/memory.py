"""Whether a run fits in memory: foreseen where that can be, and explained where it is found out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fourfold.backends.machine import memory
from fourfold.errors import InputError, TrainingError
from fourfold.pages import tables

_BYTES_PER_PARAMETER = 16  # the weight, its gradient and Adam's two moments


def check_room(parameters: int, what: str, fix: str = "Choose a smaller model.") -> None:
    if (needed := parameters * _BYTES_PER_PARAMETER) > memory():
        raise InputError(
            f"Training {what} needs {tables.size(needed)}, and this machine has {tables.size(memory())}. {fix}"
        )


@contextmanager
def allocating(fix: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # PyTorch has an error of its own for a GPU only.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
            raise TrainingError(f"There is not enough memory. {fix}") from error
        raise
