"""Memory for kernels: zeroed, aligned, and costing nothing until it is touched."""

import ctypes
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from fourfold.errors import Error

SLACK = 512  # bytes past the end of every buffer, which a kernel may read but ignores


def allocate(size: int) -> NDArray[np.uint8]:
    try:
        region = mmap.mmap(-1, size + SLACK, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise Error(
            f"Cannot allocate {size / 2**30:.1f} GiB: {error}. Use shorter input or a smaller model."
        ) from error
    prefer_huge_pages(region)
    return np.frombuffer(region, np.uint8, size)


def prefer_huge_pages(region: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # Linux only, and only kernels built with them
        region.madvise(mmap.MADV_HUGEPAGE)


def advise(array: NDArray[np.uint8], *advice: str) -> None:
    """Tell the system how part of a mapped file will be read, by the names of those MADV_ constants that it has."""
    skipped, madvise = array.ctypes.data % mmap.PAGESIZE, ctypes.CDLL(None).madvise
    for name in (name for name in advice if hasattr(mmap, name)):
        madvise(
            ctypes.c_void_p(array.ctypes.data - skipped), ctypes.c_size_t(array.nbytes + skipped), getattr(mmap, name)
        )
