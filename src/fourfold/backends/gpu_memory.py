"""A GPU's memory, for the backends that run there: how much is free, and the error when it runs out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from fourfold.batch import PAGE_TOKENS
from fourfold.errors import Error
from fourfold.model.cache import Pages

RESIDENT_SHARE = 0.8  # of the free memory, which weights that could stay in their files may take
USE_LESS = "Free some of it, or use shorter inputs, a lower cache_memory or a smaller precision."

# Given what the memory is for and the fix, it surrounds some work on the GPU.
Guard = Callable[[str, str], AbstractContextManager[None]]


def free_bytes(device: torch.device | str) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def explaining(device: torch.device | str, purpose: str, fix: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        held, total = torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)[1]
        sizes = f"this process holds {held / 2**30:.1f} of its {total / 2**30:.1f} GiB"
        error.__traceback__ = None  # its frames hold the tensors that filled the memory
        raise Error(f"{device} has too little memory {purpose}: {sizes}. {fix}") from error


class GuardedPages:
    def __init__(self, pages: Pages, guard: Guard) -> None:
        self._pages, self._guard, self.page_bytes = pages, guard, pages.page_bytes

    def reserve(self, pages: int) -> None:
        purpose = f"for {pages * PAGE_TOKENS} tokens of KV cache ({pages * self.page_bytes / 2**30:.1f} GiB)"
        with self._guard(purpose, USE_LESS):
            self._pages.reserve(pages)

    def copy(self, source: int, target: int) -> None:
        self._pages.copy(source, target)

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        with self._guard("to save a prefix", USE_LESS):
            return self._pages.read(pages)

    def write(self, pages: Sequence[int], contents: NDArray[np.uint8]) -> None:
        with self._guard("to load a prefix", USE_LESS):
            self._pages.write(pages, contents)
