# mypy: allow-untyped-defs
"""How kernels are started.

From Hopper on, a kernel may start while the one before it is still running, which hides the gap between the hundreds
of short kernels in a decoding step. So every kernel calls `await_inputs` before it touches anything but weights.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    kernel[grid](*arguments, launch_pdl=_overlaps(arguments[0].device), **options)


@cache
def _overlaps(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def await_inputs() -> None:
    if cuda_capability_geq(9, 0):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def program(axis: tl.constexpr) -> tl.tensor:
    """This program's index, wide enough for an offset into a tensor of billions of elements."""
    return tl.program_id(axis).to(tl.int64)


@triton.constexpr_function
def channels(dim: int) -> int:
    """The width of a tile that holds so many: at least what tensor cores multiply."""
    return max(16, triton.next_power_of_2(dim))


@triton.jit
def find_group(firsts, tile, groups, STRIDE: tl.constexpr, EACH: tl.constexpr, TILE: tl.constexpr):
    """The group of rows that a tile serves, and which of its tiles this is. A row has EACH items, and a tile TILE.

    Group g starts at tile `first row * EACH // TILE + g`, which leaves each enough, and needs no table of tiles.
    """
    low, high = 0, groups
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(firsts + middle * STRIDE) * EACH // TILE + middle <= tile
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low, tile - low - tl.load(firsts + low * STRIDE) * EACH // TILE


def fixed(value: Any) -> Any:
    """For a field of a tuple that a kernel takes: one that it is compiled for."""
    return None if value is None else tl.constexpr(value)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least one that is `size` or more."""
    return 1 << max(0, size - 1).bit_length()
