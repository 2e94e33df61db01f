"""A lowered plan bound to memory: a buffer for each value, and the table of steps that the team walks."""

import inspect
import math
import struct
import time
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fourfold.backends.cpu import compiler
from fourfold.backends.cpu.kernels.pages import SHELF
from fourfold.backends.cpu.kernels.step import COMING_WORDS, STEP_WORDS
from fourfold.backends.cpu.kernels.tables import records
from fourfold.backends.cpu.language.values import round_up
from fourfold.backends.cpu.lowering import Call, Fallback, Lowering, PassingPages, Pointers, View
from fourfold.backends.cpu.lowering.core import LEAST_ROWS
from fourfold.backends.cpu.memory import SLACK, allocate
from fourfold.backends.cpu.team import MAX_STEPS, Team
from fourfold.backends.plan import Value, Weight, map_arguments
from fourfold.batch import PAGE_TOKENS, Batch, Rows

_SLICE_WORK = 1 << 35  # multiplications between returns to Python, where Ctrl-C is noticed: a fraction of a second


def _stride(value: Value) -> int:
    """Kernels write whole strips. One more line keeps rows from falling on the same cache sets."""
    return round_up(value.width, 64) + 16


def _room(rows: Rows) -> Rows:
    """The kind of rows whose count bounds this one's."""
    return "tokens" if isinstance(rows, int) else rows


def _views(call: Call | Fallback) -> Iterator[View]:
    for item in call.views.values() if isinstance(call, Fallback) else call.arguments:
        yield from item.views if isinstance(item, Pointers) else [item] if isinstance(item, View) else []


class Program:
    def __init__(self, lowering: Lowering, team: Team) -> None:
        self.lowering, self.team, self.calls = lowering, team, lowering.calls
        self.times: array[int] | None = None  # set it to have the clock noted after each call
        self._capacity: dict[Rows, int] = {"tokens": 0, "read": 0, "sequences": 0}
        self._kept: set[Value] = set()
        self._work = sum(call.work for call in self.calls if isinstance(call, Call))
        self._stops = [*(n for n, call in enumerate(self.calls) if isinstance(call, Fallback)), len(self.calls)]

    def run(self, batch: Batch) -> NDArray[np.float32]:
        words, tokens, read = records(batch)
        rows: dict[Rows, int] = {"tokens": tokens, "read": read, "sequences": len(batch.spans)}
        capacity = self._capacity
        if tokens > capacity["tokens"] or read > capacity["read"] or len(batch.spans) > capacity["sequences"]:
            self._bind({name: max(LEAST_ROWS, capacity[name], 1 << (n - 1).bit_length()) for name, n in rows.items()})
        slice_steps = min(MAX_STEPS, len(self.calls) * _SLICE_WORK // (tokens * self._work + 1) + 1)
        start = 0
        for stop in self._stops:
            for first in range(start, stop, slice_steps):
                steps, count = self._steps_address + first * STEP_WORDS * 8, min(slice_steps, stop - first)
                times = 0 if self.times is None else self.times.buffer_info()[0] + 8 * first
                self.team.run(steps, count, words.buffer_info()[0], self.lowering.scratch_bytes, times)
            if stop < len(self.calls):
                self._run_in_pytorch(self.calls[stop], batch)
                if self.times is not None:
                    self.times[stop] = time.monotonic_ns()
            start = stop + 1
        return self._result[: rows[self._result_rows]]

    def keep(self, values: Iterable[Value]) -> None:
        """Let these values outlast a run, so that `value` can read them."""
        self._kept.update(self.lowering.view(value).value for value in values)
        self._capacity = dict.fromkeys(self._capacity, 0)

    def value(self, value: Value, rows: int) -> NDArray[np.float32]:
        return self._array(self.lowering.view(value), value.width, rows)

    def _bind(self, capacity: dict[Rows, int]) -> None:
        """Make room for that many rows of each kind, and write each step's words."""
        self._capacity = dict.fromkeys(capacity, 0)  # so that an interruption leaves nothing half bound
        passing_pages = round_up(capacity["tokens"] // PAGE_TOKENS + capacity["sequences"], SHELF)
        self._passing = allocate(passing_pages * self.lowering.passing_page_bytes)
        self._passing_base = np.array([self._passing.ctypes.data], np.int64)
        values = {view.value for call in self.calls for view in _views(call)}
        self._buffers = self._place({value: (capacity[_room(value.rows)], _stride(value)) for value in values})
        self._addresses = {value: buffer.ctypes.data for value, buffer in self._buffers.items()}
        self._pointers: list[NDArray[np.int64]] = []  # kept alive for the kernels
        self._steps, coming = np.zeros((len(self.calls), STEP_WORDS), np.int64), (0,) * COMING_WORDS
        for words, call in zip(self._steps[::-1], self.calls[::-1], strict=True):
            if isinstance(call, Call):
                words[-COMING_WORDS:], coming = coming, call.matrix or coming
                kernel = compiler.address(call.kernel, self.lowering.target, **call.options)
                arguments = [word for argument in call.arguments for word in self._words(argument)]
                words[: 1 + len(arguments)] = kernel, *arguments
        self._steps_address, result = self._steps.ctypes.data, self.lowering.result
        self._result_rows: Rows = result.value.rows if result else "tokens"
        self._result = np.empty((0, 0), np.float32)
        if result:
            self._result = self._array(result, result.value.width, capacity[self._result_rows])
        self._capacity = capacity

    def _place(self, shapes: dict[Value, tuple[int, int]]) -> dict[Value, NDArray[np.float32]]:
        """Give each value a buffer, reusing those of values that no later call reads."""
        last_use = {view.value: index for index, call in enumerate(self.calls) for view in _views(call)}
        # A thread that has fallen behind reads these to learn that its step is over, so they are never reused.
        last_use |= dict.fromkeys([*self.lowering.tables, *self._kept], len(self.calls))
        free: dict[int, list[int]] = defaultdict(list)
        offsets: dict[Value, int] = {}
        end = 0
        for index, call in enumerate(self.calls):
            sizes = {view.value: 4 * math.prod(shapes[view.value]) + SLACK for view in _views(call)}
            for value, size in sizes.items():
                if value not in offsets:
                    offsets[value], end = (free[size].pop(), end) if free[size] else (end, end + size)
            for value, size in sizes.items():
                if last_use[value] == index:
                    free[size].append(offsets[value])
        memory = allocate(end)
        return {value: np.ndarray(shapes[value], np.float32, memory, offset) for value, offset in offsets.items()}

    def _words(self, argument: Any) -> tuple[int, ...]:
        match argument:
            case int():
                return (argument,)
            case View(value, start):
                return self._addresses[value] + 4 * start, _stride(value)
            case float():
                return struct.unpack("i", struct.pack("f", argument))
            case Pointers(views):
                self._pointers.append(np.array([self._words(view) for view in views], np.int64))
                return (self._pointers[-1].ctypes.data,)
            case PassingPages():
                return (self._passing_base.ctypes.data,)
        return argument

    def _array(self, view: View, width: int, rows: int) -> NDArray[np.float32]:
        return self._buffers[view.value][:rows, view.start : view.start + width]

    def _run_in_pytorch(self, call: Any, batch: Batch) -> None:
        import torch

        from fourfold.model.ops import OPS

        def tensor(item: Value | Weight) -> torch.Tensor:
            if isinstance(item, Value):
                return torch.from_numpy(self._array(call.views[item], item.width, sum(batch.lengths(item.rows))))
            stored = self.lowering.bundle.arrays[f"floats {item.name}"].bytes
            return torch.tensor(stored.view(np.float32)).view(item.shape)

        op, arguments = OPS[call.step.op], map_arguments(call.step.arguments, Value | Weight, tensor)
        if "batch" in inspect.signature(op).parameters:
            arguments["batch"] = batch
        tensor(call.step.output).copy_(op(**arguments))
