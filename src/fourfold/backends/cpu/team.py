"""The threads that walk a plan together, without the GIL, and sleep when there is none."""

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache
from queue import SimpleQueue

import numpy as np
from llvmlite import ir

from fourfold.backends.cpu import compiler
from fourfold.backends.cpu.kernels.step import STEP_WORDS, Job, Thread, now, relax, wait
from fourfold.backends.cpu.language.control import loop, when, while_
from fourfold.backends.cpu.language.pointers import Pointer, local
from fourfold.backends.cpu.language.values import ADDRESS, I64, VOID, Variable, current, round_up
from fourfold.backends.cpu.memory import allocate
from fourfold.backends.cpu.target import Target

MAX_STEPS = 4096  # in one job
_LINGER_NS = 500_000  # longer than Python takes between two steps of a generation
_CLOSED = 1 << 32  # added to Job.INSIDE while no job may be joined


def _walk(job: Pointer, number: Pointer) -> None:
    thread = local(I64, Thread.WORDS)
    thread[0], thread[1], thread[3], thread[4] = job.address, number[0], 0, 0
    for index in loop(job[Job.STEP_COUNT]):
        thread[2] = index
        step = Pointer(job[Job.STEPS], I64) + index * STEP_WORDS
        kernel = current.builder.inttoptr(step[0].raw, ir.FunctionType(VOID, [ADDRESS, ADDRESS]).as_pointer())
        current.builder.call(kernel, [thread.raw, step.raw])
        with when(number[0].equals(0) & job[Job.TIMES].differs(0)):
            Pointer(job[Job.TIMES], I64)[index] = now()


def lead(job: Pointer, number: Pointer) -> None:
    """Open the job, do it with whoever joins, and return once they have all left."""
    for row in loop(job[Job.THREADS] + 1):
        counters = Pointer(job[Job.COUNTERS], I64) + row * job[Job.COUNTER_STRIDE]
        for index in loop(job[Job.STEP_COUNT]):
            counters[index] = 0
    (job + Job.INSIDE).atomic_add(-_CLOSED)
    (job + Job.NUMBER).atomic_add(1)
    _walk(job, number)
    (job + Job.INSIDE).atomic_add(_CLOSED)
    wait(lambda: (job + Job.INSIDE).atomic_load().differs(_CLOSED))


def follow(job: Pointer, number: Pointer) -> None:
    """Join each job as it opens, and return once none has come for a while."""
    seen, deadline = Variable(-1), Variable(now() + _LINGER_NS)
    for _ in while_(lambda: now() < deadline):
        relax()
        latest = (job + Job.NUMBER).atomic_load()
        with when(latest.differs(seen)):
            seen.set(latest)
            with when((job + Job.INSIDE).atomic_add(1) < _CLOSED):
                _walk(job, number)
            (job + Job.INSIDE).atomic_add(-1)
            deadline.set(now() + _LINGER_NS)


class Team:
    """The caller and `threads - 1` helpers. Models with the same thread count share one, and take turns."""

    def __init__(self, target: Target, threads: int) -> None:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self._lead, self._follow = (signature(compiler.address(function, target)) for function in (lead, follow))
        self._threads = threads
        self._numbers = np.arange(threads, dtype=np.int64)
        self._counters = allocate((threads + 1) * MAX_STEPS * 8)
        self._scratch, self._scratch_bytes = allocate(0), 0
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        words = allocate(Job.WORDS * 8).view(np.int64)
        words[[Job.THREADS, Job.COUNTERS, Job.COUNTER_STRIDE]] = self._threads, self._counters.ctypes.data, MAX_STEPS
        words[Job.INSIDE] = _CLOSED
        self._job, self._addresses = words.data, (words.ctypes.data, self._numbers.ctypes.data)
        self._turn, self._helpers, self._busy = threading.Lock(), 0, False
        self._sleepers: list[SimpleQueue[None]] = []

    def _help(self, number: int) -> None:
        job, numbers = self._addresses
        bell: SimpleQueue[None] = SimpleQueue()
        while True:
            self._follow(job, numbers + 8 * number)
            self._sleepers.append(bell)
            if self._busy:  # a job began before the leader could know to ring
                self._ring()
            bell.get()

    def _ring(self) -> None:
        with suppress(IndexError):
            while True:
                self._sleepers.pop().put(None)

    def run(self, steps: int, count: int, records: int, scratch_bytes: int, times: int = 0) -> None:
        """Do `count` steps. The other arguments are addresses, and the scratch memory that each thread needs."""
        with self._turn:
            while self._helpers < self._threads - 1:
                self._helpers += 1
                threading.Thread(target=self._help, args=(self._helpers,), name="fourfold", daemon=True).start()
            if scratch_bytes > self._scratch_bytes:
                size = round_up(scratch_bytes, 4096)
                self._scratch, self._scratch_bytes = allocate(self._threads * size), size
                self._scratch_address = self._scratch.ctypes.data
            job = self._job
            job[0], job[1], job[2] = steps, count, records  # the first words of Job, in order
            job[3], job[4], job[5] = self._scratch_address, self._scratch_bytes, times
            try:
                self._busy = True
                if self._sleepers:
                    self._ring()
                self._lead(*self._addresses)
            finally:
                self._busy = False


@cache
def team(target: Target, threads: int) -> Team:
    return Team(target, threads)
