# mypy: allow-untyped-defs
"""One pool of cache pages on the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.device import Device
from fourfold.backends.cuda.launch import await_inputs, blocks, launch
from fourfold.backends.gpu_memory import USE_LESS, GuardedPages
from fourfold.model.cache import Pages

_BLOCK_BYTES = 4096


class DevicePages(GuardedPages):
    def __init__(self, pages: Pages, device: Device) -> None:
        super().__init__(pages, device.working)
        self._device, self._reserved = device, 0
        self._pools: Tensor | None = None  # each one's address, and the bytes in a page of it
        self._most_bytes = 0

    def reserve(self, pages: int) -> None:
        if pages > self._reserved and self.page_bytes:
            self._device.forget_graphs()
            self._pools = None
            super().reserve(pages)
            self._reserved = pages

    def copy(self, source: int, target: int) -> None:
        """In every pool at once: beams fork at each step, and a launch for each layer would cost more than the step."""
        if not self.page_bytes:
            return
        with self._guard("to copy a page of KV cache", USE_LESS):
            if self._pools is None:
                pools = [(pool.data_ptr(), pool[0].nbytes) for pair in self._pages.tensors.values() for pool in pair]
                self._pools = torch.tensor(pools, device=self._device.location)
                self._most_bytes = max(size for _, size in pools)
            grid = len(self._pools), blocks(self._most_bytes, _BLOCK_BYTES)
            launch(_copy_page, grid, self._pools, source, target, _BLOCK_BYTES, num_warps=8)


@triton.jit(do_not_specialize=["source", "target"])
def _copy_page(pools, source, target, BLOCK: tl.constexpr):
    await_inputs()
    pool = tl.load(pools + 2 * tl.program_id(0)).to(tl.pointer_type(tl.int8))
    size, byte = tl.load(pools + 2 * tl.program_id(0) + 1), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pool + target * size + byte, tl.load(pool + source * size + byte, byte < size), byte < size)
