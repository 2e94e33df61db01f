"""How a kernel gets its arguments, and how the threads that all call it share its work."""

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from fourfold.backends.cpu.language.control import either, loop, when, while_
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import (
    F32,
    I8,
    I32,
    I64,
    VOID,
    Index,
    Value,
    Variable,
    call,
    ceil_div,
    current,
    maximum,
    minimum,
    select,
)

# A step of a plan is its kernel's address and arguments. Its last words say where the next matrix of weights is.
STEP_WORDS, COMING_WORDS = 32, 4
LIGHT_VALUES = 2048
_FETCH_BYTES = 48 * 1024  # of each bank
_SPIN_NS, _YIELD_NS = 30_000, 300_000


class Job(IntEnum):
    """The words that a team shares. The two that threads contend for have cache lines of their own."""

    STEPS = 0
    STEP_COUNT = 1
    RECORDS = 2
    SCRATCH = 3
    SCRATCH_BYTES = 4
    TIMES = 5  # 0, or where the caller notes the clock after each step
    THREADS = 6
    COUNTERS = 7  # [threads + 1, COUNTER_STRIDE]: each thread's tasks claimed in each step, then all tasks done
    COUNTER_STRIDE = 8
    NUMBER = 16
    INSIDE = 32
    WORDS = 48


class Thread:
    """One thread's view of the step that it has reached."""

    WORDS = 5  # the job, the thread's number, the step's number, then the weights being fetched and how far

    def __init__(self, words: Pointer, step_words: Pointer) -> None:
        self.job, self.number, self.step = Pointer(words[0], I64), words[1], words[2]
        self.threads, self.records = self.job[Job.THREADS], Pointer(self.job[Job.RECORDS], I32)
        self.scratch = Pointer(self.job[Job.SCRATCH] + self.number * self.job[Job.SCRATCH_BYTES], I8)
        self._fetching, self._coming = words + 3, step_words + (STEP_WORDS - COMING_WORDS)

    def share(self, tasks: Value, light: Value | None = None) -> Iterator[Value]:
        """Loop over the tasks that this thread wins, then wait until every task is done. Once for each step.

        A thread starts on its own run of tasks, which keeps its data and its prefetching in order, and then takes
        from the others'. Waiting is for tasks and not for threads, so one that is late or asleep holds up nobody.
        Such a thread may read `tasks` long after the step, so it must come from tables and arguments alone.
        The leader does `light` work alone, since sharing it would cost more.
        """
        counters, stride = Pointer(self.job[Job.COUNTERS], I64) + self.step, self.job[Job.COUNTER_STRIDE]
        done = counters + self.threads * stride
        alone = self.threads.equals(1) | tasks.equals(1)
        alone = alone if light is None else alone | light
        owners = select(alone, 1, self.threads)
        visited, unfinished = Variable(0), Variable((tasks > 0) & (self.number < owners))
        for _ in while_(lambda: unfinished & (visited < owners)):
            owner = (self.number + visited) % owners
            first, stop = (ceil_div(tasks * each, owners) for each in (owner, owner + 1))
            claimed, finished, task = counters + owner * stride, Variable(0), Variable(select(alone, 0, stop))
            with when(~alone & (first + claimed.atomic_load() < stop)):
                task.set(first + claimed.atomic_add(1))
            for _ in while_(lambda: task < stop):  # noqa: B023
                yield task.get()
                finished += 1
                for by_itself in either(alone):
                    task.set(task + 1 if by_itself else first + claimed.atomic_add(1))
            for by_itself in either(alone):
                if by_itself:
                    done.atomic_store(tasks)
                else:
                    with when(finished > 0):
                        done.atomic_add(finished)
            unfinished.set(done.atomic_load() < tasks)
            visited.set(visited + 1)
        wait(lambda: done.atomic_load() < tasks, self._fetch_coming)

    def share_rows(self, rows: Value, width: Index) -> Iterator[Value]:
        """`share` for a little work on each row, in tasks that are worth a claim."""
        run = maximum(1, minimum(16384 // maximum(width, 1), ceil_div(rows, self.threads)))
        for task in self.share(ceil_div(rows, run), rows * width < LIGHT_VALUES):
            yield from loop(task * run, minimum(rows, task * run + run))

    def _fetch_coming(self) -> None:
        """While waiting, fetch the start of this thread's share of the next matrix, which keeps memory busy."""
        address, banks, strips, strip_bytes = (self._coming[index] for index in range(COMING_WORDS))
        with when(address.differs(self._fetching[0])):
            self._fetching[0], self._fetching[1] = address, 0
        fetched = self._fetching[1]
        with when(fetched < minimum(strips // self.threads * strip_bytes, _FETCH_BYTES)):
            start = Pointer(address + ceil_div(strips * self.number, self.threads) * strip_bytes + fetched, I8)
            for bank in loop(banks):
                for line in (0, 64):
                    (start + bank * strips * strip_bytes + line).prefetch(level=2)
            self._fetching[1] = fetched + 128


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


def wait(blocked: Callable[[], Value], meanwhile: Callable[[], None] = lambda: None) -> None:
    """Spin, then yield, then nap: a thread that waits long is waiting for one that needs its core."""
    spins, start = Variable(0), Variable(0)
    for _ in while_(blocked):
        meanwhile()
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
    """A kernel's argument: a list of int32 that describes the batch. Its length lies just before it."""

    def __init__(self, place: Matrix) -> None:
        self.items = place.first.view(I32) + 1
        self.count = place.first.view(I32)[0]

    def __getitem__(self, index: Index) -> Value:
        return self.items[index]


def given(argument: Pointer | Matrix) -> Value:
    return (argument.first if isinstance(argument, Matrix) else argument).address.differs(0)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make a step of a plan. Positional arguments are read from the step's words, as their annotations say."""
    parameters = list(inspect.signature(function).parameters.values())[1:]

    @functools.wraps(function)
    def generate(thread_words: Pointer, step_words: Pointer, **options: Any) -> None:
        thread, words = Thread(thread_words, step_words), (step_words[index] for index in range(1, STEP_WORDS))
        readers: dict[type, Callable[[], Any]] = {
            Value: lambda: next(words),
            Float: lambda: next(words).to(I32).view(F32),
            Floats: lambda: Pointer(next(words), F32),
            Bytes: lambda: Pointer(next(words), I8),
            Matrix: lambda: Matrix(next(words), next(words)),
            Table: lambda: Table(Matrix(next(words), next(words))),
        }
        function(thread, *(readers[p.annotation]() for p in parameters if p.kind != p.KEYWORD_ONLY), **options)

    return generate
