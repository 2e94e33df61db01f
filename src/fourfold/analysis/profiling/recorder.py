"""Watches a backend while it runs. It only notes clocks and copies routes: all else is worked out afterwards."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fourfold.backends import Backend
from fourfold.backends.plan import Plan, Step, Value, Weight
from fourfold.batch import Batch
from fourfold.families import Adapter

Output = NDArray[np.float32]

_PRODUCTS = ("linear", "project")
_PLACE = re.compile(r"(\w+\.layers\.)?\d+\.|\.\d+|\.weight$")


class Label(NamedTuple):
    name: str
    runs_in: str


@dataclass(slots=True)
class Ran:
    """One call of `Backend.run`. Times are nanoseconds on the monotonic clock."""

    program: str
    batch: Batch
    start: int
    end: int
    pages: Sequence[tuple[Sequence[int], Sequence[int]]]  # copies of each span's two tables, which are reused
    plan: Plan | None = None  # None: the model's own
    labels: Sequence[Label] = ()
    clocks: Sequence[int] = ()  # before the first of those, and after each
    routes: Sequence[Output] = ()  # for each "experts" step


def op_name(op: str, weight: str | None) -> str:
    """Products are told apart by what their weight is for, in whichever layer."""
    if op not in _PRODUCTS or weight is None:
        return op
    return f"{op} {'head' if weight.startswith('heads.') or weight.endswith('tokens') else _PLACE.sub('', weight)}"


def step_name(step: Step) -> str:
    weight = step.arguments.get("weight")
    return op_name(step.op, weight.name if isinstance(weight, Weight) else None)


@contextmanager
def recording(backend: Backend, device: str) -> Iterator[list[Ran]]:
    """Gives a list that every step of the backend is added to."""
    # On a GPU, an op returns before its work is done.
    kind = _Kernels if hasattr(backend, "bundle") else _Ops if device == "cpu" else _Steps
    watcher, standing_in = kind(backend), vars(backend).get("run")
    vars(backend)["run"] = watcher.run
    try:
        yield watcher.steps
    finally:
        del vars(backend)["run"]
        if standing_in:
            vars(backend)["run"] = standing_in


def _tables(batch: Batch) -> list[tuple[Sequence[int], Sequence[int]]]:
    return [(span.pages[:], span.source_pages[:]) for span in batch.spans]


class _Steps:
    """Times each step as a whole."""

    def __init__(self, backend: Any) -> None:
        self.steps: list[Ran] = []
        self._backend, self._run = backend, backend.run

    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> Output:
        start = monotonic_ns()
        output = self._run(program, batch, adapter)
        self.steps.append(Ran(program, batch, start, monotonic_ns(), _tables(batch)))
        return output


class _Kernels(_Steps):
    """The native backend's leading thread notes the clock after each call.

    A step streams weights through the processor's caches, so Python runs slowly after it, and as little as can be.
    """

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._known: dict[tuple[str, int], tuple[Any, array[int], Plan, list[Label], list[Value]]] = {}

    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> Output:
        bound, clocks, plan, labels, routes = self._known.get((program, id(adapter))) or self._learn(program, adapter)
        bound.times, start = clocks, monotonic_ns()
        try:
            output = self._run(program, batch, adapter)
        finally:
            bound.times = None
        pages = _tables(batch) if len(batch.spans) > 1 else ()
        self.steps.append(ran := Ran(program, batch, start, monotonic_ns(), pages, plan, labels, clocks[:]))
        if routes:
            counts = {rows: sum(batch.lengths(rows)) for rows in {value.rows for value in routes}}
            ran.routes = [bound.value(value, counts[value.rows]).copy() for value in routes]
        return output

    def _learn(self, program: str, adapter: Adapter | None) -> tuple[Any, array[int], Plan, list[Label], list[Value]]:
        from fourfold.backends.cpu.lowering import Fallback

        bound = self._backend.program(program, adapter)
        plan, clocks = bound.lowering.bundle.plan(program), array("q", [0]) * len(bound.calls)
        places = ("PyTorch" if isinstance(call, Fallback) else "kernel" for call in bound.calls)
        # The first call only lists the batch's tokens. Its time is mostly Python's, and is left to the engine.
        labels = list(map(Label, map(step_name, bound.lowering.steps), places))[1:]
        if routes := [step.arguments["routes"] for step in plan if step.op == "experts"]:
            bound.keep(routes)
        return self._known.setdefault((program, id(adapter)), (bound, clocks, plan, labels, routes))


class _Ops(_Steps):
    """The reference backend hands each op over."""

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._names: dict[Any, str] = {id(tensor): name for name, tensor in backend.model.named_parameters()}
        self._labels: dict[Any, Label] = {}

    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> Output:
        from fourfold.model import ops

        labels: list[Label] = []
        clocks, routes, known = [monotonic_ns()], [], self._labels

        def timed(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result, name = op(*args, **kwargs), op.__name__
            key = id(args[1]) if name in _PRODUCTS else name
            labels.append(
                known.get(key) or known.setdefault(key, Label(op_name(name, self._names.get(key)), "PyTorch"))
            )
            if name == "experts":
                routes.append(args[1].numpy())
            clocks.append(monotonic_ns())
            return result

        with ops.intercepted(timed):
            output = self._run(program, batch, adapter)
        self.steps.append(Ran(program, batch, clocks[0], monotonic_ns(), _tables(batch), None, labels, clocks, routes))
        return output
