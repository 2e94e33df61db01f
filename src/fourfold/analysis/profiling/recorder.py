"""Watches a backend while it runs. It only notes clocks and copies routes: all else is worked out afterwards."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fourfold.backends import Backend
from fourfold.backends.plan import Plan, Step, Weight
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
    end: int = 0
    pages: Sequence[tuple[Sequence[int], Sequence[int]]] = ()  # copies of each span's two tables, which are reused
    plan: Plan | None = None  # None: the model's own
    labels: Sequence[Label] = ()
    clocks: Sequence[int] | NDArray[np.int64] = ()  # before the first of those, and after each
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
    steps: list[Ran] = []
    watch: Callable[..., Output] = _whole
    if hasattr(backend, "bundle"):
        watch = _Kernels(backend).run
    elif device == "cpu":  # on a GPU, an op returns before its work is done
        watch = _Ops(backend).run
    plain, standing_in = backend.run, vars(backend).get("run")

    def run(program: str, batch: Batch, adapter: Adapter | None = None) -> Output:
        ran = Ran(program, batch, monotonic_ns())
        if len(batch.spans) > 1:
            ran.pages = [(span.pages[:], span.source_pages[:]) for span in batch.spans]
        output = watch(plain, ran, adapter)
        ran.end = monotonic_ns()
        steps.append(ran)
        return output

    vars(backend)["run"] = run
    try:
        yield steps
    finally:
        del vars(backend)["run"]
        if standing_in:
            vars(backend)["run"] = standing_in


def _whole(run: Callable[..., Output], ran: Ran, adapter: Adapter | None) -> Output:
    return run(ran.program, ran.batch, adapter)


class _Kernels:
    """The native backend's leading thread notes the clock after each call."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._known: dict[Any, tuple[Plan, list[Label], list[Any]]] = {}

    def run(self, run: Callable[..., Output], ran: Ran, adapter: Adapter | None) -> Output:
        program = self._backend.program(ran.program, adapter)
        ran.plan, ran.labels, routes = self._known.get(program) or self._learn(program)
        ran.clocks = program.times = np.empty(len(program.calls), np.int64)
        try:
            output = run(ran.program, ran.batch, adapter)
        finally:
            program.times = None
        if routes:
            counts = {rows: sum(ran.batch.lengths(rows)) for rows in {value.rows for value in routes}}
            ran.routes = [program.value(value, counts[value.rows]).copy() for value in routes]
        return output

    def _learn(self, program: Any) -> tuple[Plan, list[Label], list[Any]]:
        from fourfold.backends.cpu.lowering import Fallback

        steps = program.lowering.steps
        plan = list({id(step): step for step in steps}.values())
        places = ("PyTorch" if isinstance(call, Fallback) else "kernel" for call in program.calls)
        # The first call only lists the batch's tokens. Its time is mostly Python's, and is left to the engine.
        labels = list(map(Label, map(step_name, steps), places))[1:]
        if routes := [step.arguments["routes"] for step in plan if step.op == "experts"]:
            program.keep(routes)
        self._known[program] = plan, labels, routes
        return self._known[program]


class _Ops:
    """The reference backend hands each op over."""

    def __init__(self, backend: Any) -> None:
        self._names = {id(tensor): name for name, tensor in backend.model.named_parameters()}
        self._labels: dict[tuple[Any, int], Label] = {}

    def run(self, run: Callable[..., Output], ran: Ran, adapter: Adapter | None) -> Output:
        from fourfold.model import ops

        labels: list[Label] = []
        clocks, routes, known = [monotonic_ns()], [], self._labels

        def timed(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result, name = op(*args, **kwargs), op.__name__
            key = op, id(args[1]) if name in _PRODUCTS else 0
            if key not in known:
                known[key] = Label(op_name(name, self._names.get(key[1])), "PyTorch")
            if name == "experts":
                routes.append(args[1].numpy())
            labels.append(known[key])
            clocks.append(monotonic_ns())
            return result

        with ops.intercepted(timed):
            output = run(ran.program, ran.batch, adapter)
        ran.labels, ran.clocks, ran.routes = labels, clocks, routes
        return output
