"""Holds PyTorch to a number of threads. Left alone it counts the host's cores, and not a container's share."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch

_IMPORTED_BY = os.getpid()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    # A forked process has lost OpenMP's threads, and would wait for them for ever.
    torch.set_num_threads(count if os.getpid() == _IMPORTED_BY else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def workers(count: int) -> Iterator[Executor]:
    """Threads that each run PyTorch by themselves.

    Its own threads meet after every op, which is many times slower when one lacks a core, and how it divides a sum
    among them changes the result.
    """
    with torch_threads(1):
        pool = ThreadPoolExecutor(count, "fourfold-packing", initializer=torch.set_num_threads, initargs=(1,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
