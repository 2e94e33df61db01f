"""How a kernel gets its arguments, and how the threads that all call it share its work."""

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from fourfold.backends.cpu.language import (
    F32,
    I8,
    I32,
    I64,
    VOID,
    Index,
    Pointer,
    Value,
    Variable,
    call,
    ceil_div,
    current,
    either,
    local,
    loop,
    maximum,
    minimum,
    when,
    while_,
)

STEP_WORDS = 24  # a step of a plan: its kernel's address, then the arguments
_SPIN_NS, _YIELD_NS = 30_000, 300_000


class Job(IntEnum):
    """The words that a team shares. The two that threads contend for have cache lines of their own."""

    STEPS = 0
    STEP_COUNT = 1
    TABLES = 2
    PAGES = 3
    SCRATCH = 4
    SCRATCH_BYTES = 5
    TIMES = 6  # 0, or where the caller notes the clock after each step
    THREADS = 7
    COUNTERS = 8  # [threads + 1, COUNTER_STRIDE]: each thread's tasks claimed in each step, then all tasks done
    COUNTER_STRIDE = 9
    NUMBER = 16
    INSIDE = 32
    WORDS = 48


class Thread:
    """One thread's view of the step that it has reached."""

    def __init__(self, words: Pointer) -> None:
        self.job, self.number, self.step = Pointer(words[0], I64), words[1], words[2]
        self.threads = self.job[Job.THREADS]
        self.scratch = Pointer(self.job[Job.SCRATCH] + self.number * self.job[Job.SCRATCH_BYTES], I8)

    def share(self, tasks: Value) -> Iterator[Value]:
        """Loop over the tasks that this thread wins, then wait until every task is done. Once for each step.

        A thread starts on its own run of tasks, which keeps its data and its prefetching in order, and then takes
        from the others'. Waiting is for tasks and not for threads, so one that is late or asleep holds up nobody.
        """
        counters, stride = Pointer(self.job[Job.COUNTERS], I64) + self.step, self.job[Job.COUNTER_STRIDE]
        done = counters + self.threads * stride
        visited, unfinished = Variable(0), Variable(tasks > 0)
        for _ in while_(lambda: unfinished & (visited < self.threads)):
            owner = (self.number + visited) % self.threads
            first, stop = (ceil_div(tasks * each, self.threads) for each in (owner, owner + 1))
            claimed, finished, task = counters + owner * stride, Variable(0), Variable(stop)
            with when(first + claimed.atomic_load() < stop):
                task.set(first + claimed.atomic_add(1))
            for _ in while_(lambda: task < stop):  # noqa: B023
                yield task.get()
                finished += 1
                task.set(first + claimed.atomic_add(1))
            with when(finished > 0):
                done.atomic_add(finished)
            unfinished.set(done.atomic_load() < tasks)
            visited.set(visited + 1)
        wait(lambda: done.atomic_load() < tasks)

    def share_rows(self, rows: Value, width: Index) -> Iterator[Value]:
        """`share` for light work on each row, in tasks that are worth a claim."""
        run = maximum(1, minimum(16384 // maximum(width, 1), ceil_div(rows, self.threads)))
        for task in self.share(ceil_div(rows, run)):
            yield from loop(task * run, minimum(rows, task * run + run))


def now() -> Value:
    """Nanoseconds on the monotonic clock."""
    clock = local(I64, 2)
    call("clock_gettime", I32, Value(I32(time.CLOCK_MONOTONIC)), clock)
    return clock[0] * 1_000_000_000 + clock[1]


def relax() -> None:
    if current.target.machine == "x86_64":
        call("llvm.x86.sse2.pause", VOID)
    else:
        call("llvm.aarch64.hint", VOID, Value(I32(1)))


def wait(blocked: Callable[[], Value]) -> None:
    """Spin, then yield, then nap: a thread that waits long is waiting for one that needs its core."""
    spins, start = Variable(0), Variable(0)
    for _ in while_(blocked):
        relax()
        spins += 1
        with when(spins.equals(64)):
            start.set(now())
        with when(spins > 64):
            waited = now() - start
            with when(waited > _SPIN_NS):
                for long in either(waited > _YIELD_NS):
                    call("usleep", I32, Value(I32(20))) if long else call("sched_yield", I32)


class Floats(Pointer):
    """A kernel's argument: an address of float32 values, or 0."""


class Bytes(Pointer):
    """A kernel's argument: an address, or 0."""


class Float(Value):
    """A kernel's argument: a float32."""


class Matrix:
    """A kernel's argument: rows of float32 values, given as (address, values from one row to the next)."""

    def __init__(self, address: Value, stride: Value) -> None:
        self.first, self.stride = Pointer(address, F32), stride

    def __getitem__(self, row: Index) -> Pointer:
        return self.first + self.stride * row


class Table:
    """A kernel's argument: one of the lists of int32 that describe the batch, given by its number."""

    def __init__(self, tables: Pointer, number: Value) -> None:
        self.items, self.count = tables + tables[2 * number], tables[2 * number + 1]

    def __getitem__(self, index: Index) -> Value:
        return self.items[index]


def given(argument: Pointer | Matrix) -> Value:
    return (argument.first if isinstance(argument, Matrix) else argument).address.differs(0)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make a step of a plan. Positional arguments are read from the step's words, as their annotations say."""
    parameters = list(inspect.signature(function).parameters.values())[1:]

    @functools.wraps(function)
    def generate(thread_words: Pointer, step_words: Pointer, **options: Any) -> None:
        thread, words = Thread(thread_words), (step_words[index] for index in range(1, STEP_WORDS))
        readers: dict[type, Callable[[], Any]] = {
            Value: lambda: next(words),
            Float: lambda: next(words).to(I32).view(F32),
            Floats: lambda: Pointer(next(words), F32),
            Bytes: lambda: Pointer(next(words), I8),
            Matrix: lambda: Matrix(next(words), next(words)),
            Table: lambda: Table(Pointer(thread.job[Job.TABLES], I32), next(words)),
        }
        function(thread, *(readers[p.annotation]() for p in parameters if p.kind != p.KEYWORD_ONLY), **options)

    return generate
