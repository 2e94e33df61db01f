"""Turns each step of a plan into calls of kernels. A method's name is that of the op it handles."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.bundle import Bundle
from fourfold.backends.cpu.compiler import Generator
from fourfold.backends.cpu.kernels import attention, inputs, matmul, pages, rowwise
from fourfold.backends.cpu.kernels.dots import TILE_ROWS, dot_for
from fourfold.backends.cpu.kernels.pages import HeadLayout
from fourfold.backends.cpu.language import round_up
from fourfold.backends.cpu.memory import allocate
from fourfold.backends.cpu.tables import Tables
from fourfold.backends.cpu.target import Target
from fourfold.backends.plan import Plan, Step, Value
from fourfold.batch import PAGE_TOKENS
from fourfold.spec import Keys, ModelSpec

_GROUP_ROWS = 48  # of one attention task: each block of keys is read from L1 or L2 that many times
_SPLIT_CAPACITY = 1024  # blocks of keys, times their queries, that attention may share out at once
_ABSENT = (0, 0)  # a matrix that is not given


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
    """The address of the pages whose keys are written and read within one layer."""


@dataclass(frozen=True)
class Call:
    kernel: Generator
    arguments: list[Any]  # whole numbers, floats, pairs of them, or any of the three kinds above
    options: dict[str, Any] = field(default_factory=dict)
    work: int = 0  # multiplications for each row


@dataclass(frozen=True)
class Fallback:
    """A step that has no kernel, and runs in PyTorch."""

    step: Step
    views: dict[Value, View]


class PageLayout:
    """Where each cache lies in a page. Pages of both roles come from one pool, so they have the larger's size."""

    def __init__(self, spec: ModelSpec, kv: KVFormat) -> None:
        self.kv, self.offsets, self.bytes = kv, {}, 0
        for caches in (spec.caches("own"), spec.caches("source")):
            offset = 0
            for owner, keys in caches.items():
                self.offsets[owner] = offset
                offset += keys.heads * HeadLayout(kv, keys.key_dim, keys.value_dim).bytes
            self.bytes = max(self.bytes, offset)


class Lowering:
    def __init__(self, plan: Plan, bundle: Bundle, layout: PageLayout, target: Target, tables: Tables) -> None:
        self.bundle, self.layout, self.target, self.tables = bundle, layout, target, tables
        self.calls: list[Call | Fallback] = []
        self.scratch_bytes = 4096
        self.passing_page_bytes = 0
        self._views: dict[Value, View] = {}
        self._constants: dict[Any, np.ndarray] = {}
        for step in plan:
            getattr(self, f"_{step.op}", self._fall_back)(step)
        self.result = plan[-1].output and self._view(plan[-1].output)

    def _view(self, value: Value | None) -> Any:
        return self._views.get(value, View(value)) if value else _ABSENT

    def _weight(self, step: Step, argument: str) -> int:
        return self.bundle.array(step, argument).address if step.arguments.get(argument) else 0

    def _call(self, kernel: Generator, *arguments: Any, work: int = 0, **options: Any) -> None:
        viewed = [self._view(item) if item is None or isinstance(item, Value) else item for item in arguments]
        self.calls.append(Call(kernel, viewed, options, work))

    def _rowwise(self, kernel: Generator, step: Step, *arguments: Any, **options: Any) -> None:
        out = step.output
        assert out
        self._call(kernel, self.tables.rows(out.rows), out.width, *arguments, out, **options)

    def _fall_back(self, step: Step) -> None:
        values = [*step.uses(Value), *filter(None, [step.output])]
        self.calls.append(Fallback(step, {value: self._view(value) for value in values}))

    def _columns(self, step: Step) -> None:
        assert step.output
        whole = self._view(step.arguments["x"])
        self._views[step.output] = View(whole.value, whole.start + step.arguments["start"])

    def _lookup(self, step: Step) -> None:
        given, table = step.arguments, self.bundle.array(step, "table")
        ids, width = self.tables.field(given["by"]), given["table"].shape[1]
        arguments = float(given["scale"]), given["offset"], given.get("addend"), step.output
        self._call(rowwise.lookup, ids, table.address, width, *arguments, dtype=table.dtype)

    def _add(self, step: Step) -> None:
        self._rowwise(rowwise.add, step, step.arguments["x"], step.arguments["y"])

    def _select(self, step: Step) -> None:
        self._rowwise(rowwise.select_rows, step, step.arguments["x"])

    def _activate(self, step: Step) -> None:
        given = step.arguments
        self._rowwise(rowwise.activate, step, given["x"], activation=given["activation"], gated=given["gated"])

    def _norm(self, step: Step, weight: str, bias: str) -> tuple[Any, ...]:
        norm = step.arguments.get("norm")
        settings = (int(norm.kind == "layer"), float(norm.eps), float(norm.offset)) if norm else (0, 0.0, 0.0)
        return self._weight(step, weight), self._weight(step, bias), *settings

    def _normalize(self, step: Step) -> None:
        run = step.arguments["weight"].shape[0]
        self._rowwise(rowwise.normalize, step, run, step.arguments["x"], *self._norm(step, "weight", "bias"))

    def _linear(self, step: Step) -> None:
        given, strips, out = step.arguments, self.bundle.array(step, "weight"), step.output
        assert out
        x, precision = given["x"], strips.dtype
        dot, padded = dot_for(precision, self.target), round_up(x.width, inputs.BLOCK)  # type: ignore[arg-type]
        prepared = Value(-1 - out.number, out.rows, (inputs.HEADER + padded * dot.input_bytes) // 4)
        balance = self.bundle.array(step, "weight", "balance").address if dot.integer else 0
        rows, norm = self.tables.rows(out.rows), self._norm(step, "norm_weight", "norm_bias")
        self.scratch_bytes = max(self.scratch_bytes, 8 * padded)
        self._call(inputs.prepare, rows, x.width, x, *norm, balance, prepared, precision=precision)
        arguments = rows, prepared, strips.address, padded // dot.depth, out.width, given.get("addend"), out
        options = {"precision": precision, "activation": given.get("activation"), "gated": given.get("gated", False)}
        self._call(matmul.matmul, *arguments, work=x.width * given["weight"].shape[0], **options)

    def _rotation(self, step: Step) -> None:
        rotary = step.arguments["rotary"]
        frequencies = self._constants.setdefault(rotary, np.array(rotary.frequencies, np.float32))
        arguments = frequencies.ctypes.data, len(frequencies), float(rotary.scale), step.output
        self._call(rowwise.rotation, self.tables.field("positions"), *arguments)

    def _rotate(self, step: Step) -> None:
        given = step.arguments
        self._rowwise(
            rowwise.rotate, step, given["head_dim"], given["rotation"].width // 2, given["x"], given["rotation"]
        )

    def _cache(self, owner: str, keys: Keys, cross: bool = False) -> tuple[str, HeadLayout, tuple[Any, ...]]:
        """The role of the pages that hold a cache, a head's layout, and the kernel arguments that locate it."""
        if owner in self.layout.offsets:
            head = HeadLayout(self.layout.kv, keys.key_dim, keys.value_dim)
            return "source" if cross else "own", head, (0, self.layout.offsets[owner], self.layout.bytes, keys.heads)
        # These never leave the processor's cache, so they are narrowed only where that multiplies faster.
        head = HeadLayout(self.layout.kv if self.target.bfloat16 else "float32", keys.key_dim, keys.value_dim)
        self.passing_page_bytes = max(self.passing_page_bytes, keys.heads * head.bytes)
        return "passing", head, (PassingPages(), 0, keys.heads * head.bytes, keys.heads)

    def _store(self, step: Step) -> None:
        given = step.arguments
        role, head, place = self._cache(given["owner"], given["keys"])
        tables = self.tables.groups(role, "tokens", _GROUP_ROWS), self.tables.pages(role)
        self._call(pages.store, *tables, *place, given["k"], given["v"], layout=head)

    def _attend(self, step: Step) -> None:
        given, keys, visibility = step.arguments, step.arguments["keys"], step.arguments["visibility"]
        role, head, place = self._cache(given["owner"], keys, given["cross"])
        sharing = given["q"].width // keys.key_dim // keys.heads
        size = max(TILE_ROWS, _GROUP_ROWS // sharing // 2 * 2)
        limits = [attention.UNLIMITED if n is None else min(n, attention.UNLIMITED) for n in vars(visibility).values()]
        bias = given["distance_bias"]
        pooled = role == "source" and not bias and min(limits) == attention.UNLIMITED
        groups = self.tables.groups(role, given["rows"], size, pooled)
        split = self.tables.split(groups, _SPLIT_CAPACITY)
        piece_bytes = _SPLIT_CAPACITY * keys.heads * sharing * attention.State.row_bytes(head)
        if ("pieces", piece_bytes) not in self._constants:
            self._constants["pieces", piece_bytes] = allocate(piece_bytes)
        ending = self._constants["pieces", piece_bytes].ctypes.data, int(given["partial"]), step.output
        self.scratch_bytes = max(self.scratch_bytes, attention.scratch_bytes(head, size * sharing))
        biases = self._weight(step, "distance_bias"), bias.shape[1] + 2 * PAGE_TOKENS if bias else 0
        tables = groups, self.tables.pages(role), split
        query = sharing, *limits, float(given["scale"]), *biases, given["q"]
        self._call(attention.attend, *tables, *place, *query, *ending, layout=head)
        self._call(attention.join, groups, split, keys.heads, sharing, *ending, layout=head)

    def _merge(self, step: Step) -> None:
        assert step.output
        parts, heads = step.arguments["parts"], step.arguments["heads"]
        denominators = Pointers(tuple(View(part, part.width - heads) for part in parts))
        rows, start = self.tables.rows(step.output.rows), 0
        for part in parts:
            dim, out = part.width // heads - 1, View(step.output, start)
            self._call(rowwise.merge, rows, heads, dim, part, denominators, out, parts=len(parts))
            start += heads * dim

    def _pool(self, step: Step) -> None:
        assert step.output
        x = step.arguments["x"]
        for index, pooling in enumerate(step.arguments["poolings"]):
            self._call(
                rowwise.pool, self.tables.ends(), x.width, x, View(step.output, index * x.width), pooling=pooling
            )
