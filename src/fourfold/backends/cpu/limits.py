"""This machine's two limits, measured: the peak rate of a precision's instructions, and the bandwidth of memory."""

from functools import cache
from time import perf_counter
from typing import Any

import numpy as np

from fourfold.backends import machine
from fourfold.backends.cpu import compiler, target
from fourfold.backends.cpu.kernels.dots import Int8, dot_for
from fourfold.backends.cpu.kernels.step import STEP_WORDS, Bytes, Thread, kernel
from fourfold.backends.cpu.language.control import loop
from fourfold.backends.cpu.language.values import I8, I32, Value, Variable, current, pinned, zeros
from fourfold.backends.cpu.memory import allocate
from fourfold.backends.cpu.team import team

SECONDS = 0.3  # that each measurement takes
_SUMS, _REPEATS, _STREAMS = 12, 200_000, 4
_MOST_BYTES = 2**30  # past every processor's caches


@kernel
def multiply(thread: Thread, data: Bytes, size: Value, *, precision: Any) -> None:
    dot = dot_for(precision, current.target)
    for _ in thread.share(thread.threads):
        totals, x, w = dot.sums(1, _SUMS)[0], Variable(dot.inputs(data)), dot.weights(data, 0)
        for _ in loop(_REPEATS):
            for total in totals:
                x.set(pinned(x))  # so that no product is known to repeat
                if isinstance(dot, Int8) and dot.narrow:  # the products alone, as if adding them up were free
                    pinned(dot.pair_products(x, w))
                else:
                    total.set(pinned(dot.accumulate(total, x, w)))


@kernel
def read(thread: Thread, data: Bytes, size: Value) -> None:
    share = size // thread.threads // _STREAMS
    for task in thread.share(thread.threads):
        total = Variable(zeros(I32, 4))
        for offset in loop(0, share, 64):
            for stream in range(_STREAMS):
                line = data.view(I8) + (task * _STREAMS + stream) * share + offset
                (line + 512).prefetch()
                total += line.view(I32).load(4)
        pinned(total)


@cache
def flops_per_second(precision: Any, threads: int) -> float:
    """In a precision or a cache format. A multiplication and its addition are two."""
    dot = dot_for(precision, target.host())
    flops = 2 * threads * _REPEATS * _SUMS * dot.lanes * dot.depth / dot.parts
    return flops / _best_seconds(multiply, 4096, threads, precision=precision)


def bytes_per_second(size: int, threads: int) -> float:
    """When about `size` bytes are read again and again, so that what fits the processor's caches comes from them."""
    return _bandwidth(min(2 ** (max(size, 2**20).bit_length() - 1), _MOST_BYTES), threads)


@cache
def _bandwidth(size: int, threads: int) -> float:
    size = min(size, machine.memory() // 8)
    return size / _best_seconds(read, size, threads)


def _best_seconds(function: Any, size: int, threads: int, **options: Any) -> float:
    data, step = allocate(size), np.zeros(STEP_WORDS, np.int64)
    data[:] = 60  # as any format, a normal number
    step[:3] = compiler.address(function, target.host(), **options), data.ctypes.data, size
    workers, end = team(target.host(), threads), perf_counter() + SECONDS
    times: list[float] = []
    while len(times) < 3 or perf_counter() < end:
        start = perf_counter()
        workers.run(step.ctypes.data, count=1, records=0, scratch_bytes=4096)
        times.append(perf_counter() - start)
    return min(times)
