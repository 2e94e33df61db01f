"""A plan's kernel calls as they are gathered, and what the function that lowers each op builds them with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from typing import Any

import numpy as np

from fourfold.backends.cpu.bundle import Bundle
from fourfold.backends.cpu.compiler import Generator
from fourfold.backends.cpu.kernels import tables
from fourfold.backends.cpu.kernels.pages import Group
from fourfold.backends.cpu.kernels.tables import Field, Role, rows_code
from fourfold.backends.cpu.pool import Pool
from fourfold.backends.cpu.target import Target
from fourfold.backends.plan import Plan, Step, Value
from fourfold.batch import Rows, in_encoder

ABSENT = (0, 0)  # a matrix that is not given
LEAST_ROWS = 256  # that any value has room for

Lowerer = Callable[["Lowering", Step], None]
LOWERERS: dict[str, Lowerer] = {}


def lowers(op: str) -> Callable[[Lowerer], Lowerer]:
    def register(function: Lowerer) -> Lowerer:
        LOWERERS[op] = function
        return function

    return register


def register_mechanisms() -> None:
    """Add the ops that few models have. Importing their kernels would slow every other model's start."""
    for module in ("deepseek", "gemma", "latent", "stored"):
        import_module(f"{__package__}.{module}")


@dataclass(frozen=True)
class View:
    """A kernel's Matrix: a value's columns from `start` on."""

    value: Value
    start: int = 0


@dataclass(frozen=True)
class Pointers:
    """The address of an array of each view's address and stride."""

    views: tuple[View, ...]


class PassingPages:
    """As `Pool.address`, for the pages whose keys are written and read within one layer."""


@dataclass(frozen=True)
class Call:
    kernel: Generator
    arguments: list[Any]  # whole numbers, floats, pairs of them, or any of the three kinds above
    options: dict[str, Any] = field(default_factory=dict)
    work: int = 0  # multiplications for each row
    matrix: tuple[int, ...] = ()  # of weights, for waiting threads to fetch: address, banks, strips, bytes of a strip


@dataclass(frozen=True)
class Fallback:
    """A step that has no kernel, and runs in PyTorch."""

    step: Step
    views: dict[Value, View]


class Lowering:
    def __init__(self, plan: Plan, bundle: Bundle, pages: Pool, windows: Pool, target: Target) -> None:
        self.bundle, self.pages, self.windows, self.target = bundle, pages, windows, target
        self.calls: list[Call | Fallback] = []
        self.steps: list[Step] = []  # the one that each call was lowered from
        self.scratch_bytes = 4096
        self.passing_page_bytes = 0
        self.views: dict[Value, View] = {}
        self.constants: dict[Any, np.ndarray] = {}  # kept alive for the kernels
        self.tables: list[Value] = []
        self.made: dict[Any, Any] = {}  # values that several steps can share
        self._temporaries = count(-1, -1)
        if not all(step.op in LOWERERS for step in plan):
            register_mechanisms()
        for step in plan:
            LOWERERS.get(step.op, Lowering._fall_back)(self, step)
            self.steps += [step] * (len(self.calls) - len(self.steps))
        self.result = plan[-1].output and self.view(plan[-1].output)

    def view(self, value: Value | None) -> Any:
        return self.views.get(value, View(value)) if value else ABSENT

    def weight(self, step: Step, argument: str) -> int:
        return self.bundle.array(step, argument).address if step.arguments.get(argument) else 0

    def constant(self, array: np.ndarray) -> int:
        """The address of these numbers."""
        return self.constants.setdefault(array.tobytes(), array).ctypes.data

    def need_scratch(self, size: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, size)

    def norm(self, step: Step, weight: str, bias: str) -> tuple[Any, ...]:
        norm = step.arguments.get("norm")
        settings = (int(norm.kind == "layer"), float(norm.eps), float(norm.offset)) if norm else (0, 0.0, 0.0)
        return self.weight(step, weight), self.weight(step, bias), *settings

    def place(self, owner: str) -> tuple[Role, Pool]:
        """Where a cache lies."""
        if owner in self.windows.offsets:
            return Role.ENCODER_WINDOW if in_encoder(owner) else Role.DECODER_WINDOW, self.windows
        return Role.OWN if owner in self.pages.offsets else Role.PASSING, self.pages

    def call(
        self, kernel: Generator, *arguments: Any, work: int = 0, matrix: tuple[int, ...] = (), **options: Any
    ) -> None:
        viewed = [self.view(item) if item is None or isinstance(item, Value) else item for item in arguments]
        self.calls.append(Call(kernel, viewed, options, work, matrix))

    def rowwise(self, kernel: Generator, step: Step, *arguments: Any, **options: Any) -> None:
        out = step.output
        assert out
        self.call(kernel, self.rows(out.rows), out.width, *arguments, out, **options)

    def field(self, which: Field, rows: Rows = "tokens", among: Rows = "tokens") -> Value:
        """The table of one of the batch's fields."""
        key = int(which), rows_code(rows), rows_code(among)
        if key not in self.made:
            self.made[key] = self.table("tokens", 1)
            self.call(tables.field, *key, self.made[key])
        return self.made[key]

    def rows(self, rows: Rows) -> Value:
        """A table with an item for each row of that kind."""
        return self.field(Field.SEQUENCES, "read") if rows == "sequences" else self.field(Field.POSITIONS, rows)

    def groups(
        self, role: Role, rows: Rows, size: int, pooled: bool = False, writing: bool = False
    ) -> tuple[Value, Value]:
        key = int(role), rows_code(rows), size, int(pooled), int(writing)
        if key not in self.made:
            self.made[key] = self.table("tokens", Group.WORDS), self.table("sequences", 2)
            self.call(tables.groups, *key, *self.made[key])
        return self.made[key]

    def temporary(self, rows: Rows, width: int) -> Value:
        return Value(next(self._temporaries), rows, width)

    def table(self, rows: Rows, words: int) -> Value:
        """Room for that many words for each row. Only tables may say how many tasks a step has."""
        self.tables.append(self.temporary(rows, 1 + words))
        return self.tables[-1]

    def _fall_back(self, step: Step) -> None:
        values = [*step.uses(Value), *filter(None, [step.output])]
        self.calls.append(Fallback(step, {value: self.view(value) for value in values}))
