"""The CPU backend with each buffer at its exact size and against a page that cannot be touched.

A read or a write past that end kills the process. A write to the slack, which may only be read, is noticed afterwards.
"""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np

from fourfold.backends.cpu import backend, pool, program
from fourfold.backends.cpu.bundle import Array, open_bundle
from fourfold.backends.cpu.kernels.step import STEP_WORDS
from fourfold.backends.cpu.kernels.tables import records
from fourfold.backends.cpu.lowering import attention, core, deepseek
from fourfold.backends.cpu.memory import SLACK
from fourfold.backends.cpu.team import Team

PAGE = mmap.PAGESIZE
STALE = 0xFF  # as any kind of float a NaN, and as an index -1
_LEAST_ROWS = 4
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(size, side="end", count=1):
    """[count, size] bytes. Each row has its start, or its end, against a page that cannot be touched."""
    room = -(-size // PAGE) * PAGE
    region = np.frombuffer(mmap.mmap(-1, (count + 1) * (PAGE + room)), np.uint8).reshape(count + 1, -1)
    for row in region:
        assert _protect(row.ctypes.data, PAGE, 0) == 0
    return region[:count, PAGE + (room - size if side == "end" else 0) :][:, :size]


def fenced_copy(array, side="end", slack=0):
    (copy,) = fenced(array.nbytes + slack, side)
    copy[: array.nbytes], copy[array.nbytes :] = np.ascontiguousarray(array).ravel().view(np.uint8), STALE
    return copy[: array.nbytes]


class Guards:
    """While its patches last, every `CpuBackend` that is made is guarded on one side."""

    def __init__(self, monkeypatch, side):
        self.side, self._slacks, self._teams, self._records = side, [], {}, None
        for module in (pool, attention, program):
            monkeypatch.setattr(module, "allocate", self.allocate)
        core.register_mechanisms()
        for op, lower in core.LOWERERS.items():
            monkeypatch.setitem(core.LOWERERS, op, _noting_scratch(lower))
        monkeypatch.setattr(deepseek, "LEAST_ROWS", _LEAST_ROWS)
        monkeypatch.setattr(program, "records", self.records)
        monkeypatch.setattr(backend, "open_bundle", self.open_bundle)
        monkeypatch.setattr(backend, "Program", lambda lowering, team: _Program(self, lowering, team))
        monkeypatch.setattr(core.Lowering, "constant", self._constant())

    def allocate(self, size, fill=0):
        (memory,) = fenced(size + SLACK, self.side)
        memory[:size], memory[size:] = fill, STALE
        self._slacks.append(memory[size:])
        return memory[:size]

    def check_slacks(self, keep):
        assert all((slack == STALE).all() for slack in self._slacks), "a kernel wrote past the end of a buffer"
        del self._slacks[keep:]

    def records(self, batch):
        words, *counts = records(batch)
        self._records = fenced_copy(np.array(words), self.side)
        return SimpleNamespace(buffer_info=lambda: [self._records.ctypes.data]), *counts

    def open_bundle(self, checkpoint, *settings):
        """Weights that stay in a checkpoint's files have no slack, since a file may end with them."""
        for name, place in checkpoint.mapped.places.items() if checkpoint.mapped else ():
            checkpoint.mapped.places[name] = place._replace(file=fenced_copy(place.rows(), self.side), start=0)
        bundle = open_bundle(checkpoint, *settings)
        for name, array in bundle.arrays.items():
            bundle.arrays[name] = Array(fenced_copy(array.bytes, self.side, SLACK), array.dtype, array.width)
        return bundle

    def _constant(self):
        def constant(lowering, array):
            return lowering.constants.setdefault(array.tobytes(), fenced_copy(array, self.side)).ctypes.data

        return constant


def _noting_scratch(lower):
    def noted(lowering, step):
        lowering.scratch_bytes, needs = 0, vars(lowering).setdefault("needs", [])
        lower(lowering, step)
        needs += [lowering.scratch_bytes] * (len(lowering.calls) - len(needs))

    return noted


class _Program(program.Program):
    """No two values share a buffer, and each call has only the scratch memory that its own op asked for."""

    def __init__(self, guards, lowering, team):
        super().__init__(lowering, SimpleNamespace(run=self._walk))
        self.guards, self._team = guards, team
        self._scratch = {size: fenced(size + SLACK, guards.side, team._threads) for size in set(lowering.needs)}

    def run(self, batch):
        lasting = len(self.guards._slacks)
        self._bind({rows: max(_LEAST_ROWS, sum(batch.lengths(rows))) for rows in self._capacity})
        result = super().run(batch)
        self.guards.check_slacks(keep=lasting)
        return result

    def _place(self, shapes):
        return {
            value: self.guards.allocate(4 * rows * stride, STALE).view(np.float32).reshape(rows, stride)
            for value, (rows, stride) in shapes.items()
        }

    def _walk(self, steps, count, records, *_):
        team, first = self._team, (steps - self._steps_address) // (8 * STEP_WORDS)
        for index, size in enumerate(self.lowering.needs[first : first + count]):
            scratch = self._scratch[size]
            scratch[:] = STALE
            team._scratch_address, team._scratch_bytes = scratch.ctypes.data, scratch.strides[0]
            try:
                Team.run(team, steps + 8 * STEP_WORDS * index, 1, records, 0)
            finally:
                team._scratch_bytes = 0  # so that its next user allocates its own
            assert (scratch[:, size:] == STALE).all(), f"{self.calls[first + index].kernel} needs more scratch memory"
