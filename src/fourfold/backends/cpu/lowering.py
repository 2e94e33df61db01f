"""Turns each step of a plan into calls of kernels. A method's name is that of the op it handles."""

from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.bundle import Array, Bundle
from fourfold.backends.cpu.compiler import Generator
from fourfold.backends.cpu.kernels import attention, inputs, matmul, pages, rowwise
from fourfold.backends.cpu.kernels.dots import TILE_ROWS, dot_for
from fourfold.backends.cpu.kernels.pages import HeadLayout
from fourfold.backends.cpu.language import round_up
from fourfold.backends.cpu.memory import allocate
from fourfold.backends.cpu.tables import PageRole, Tables
from fourfold.backends.cpu.target import Target
from fourfold.backends.plan import Plan, Step, Value
from fourfold.spec import FULL, Keys, ModelSpec, Visibility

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


@dataclass(frozen=True)
class _Cache:
    role: PageRole
    head: HeadLayout
    heads: int
    pool: PassingPages | int
    offset: int
    page_bytes: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.pool, self.offset, self.page_bytes, self.heads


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

    def _cache(self, owner: str, keys: Keys, cross: bool = False) -> _Cache:
        if owner not in self.layout.offsets:
            # These never leave the processor's cache, so they are narrowed only where that multiplies faster.
            return self._passing_cache(keys, self.layout.kv if self.target.bfloat16 else "float32")
        head = HeadLayout(self.layout.kv, keys.key_dim, keys.value_dim)
        return _Cache("source" if cross else "own", head, keys.heads, 0, self.layout.offsets[owner], self.layout.bytes)

    def _passing_cache(self, keys: Keys, kv: KVFormat) -> _Cache:
        head = HeadLayout(kv, keys.key_dim, keys.value_dim)
        self.passing_page_bytes = max(self.passing_page_bytes, keys.heads * head.bytes)
        return _Cache("passing", head, keys.heads, PassingPages(), 0, keys.heads * head.bytes)

    def _store(self, step: Step) -> None:
        given = step.arguments
        self._write(self._cache(given["owner"], given["keys"]), given["k"], given["v"])

    def _write(self, cache: _Cache, k: Value, v: Value) -> None:
        tables = self.tables.groups(cache.role, "tokens", _GROUP_ROWS), self.tables.pages(cache.role)
        self._call(pages.store, *tables, *cache.arguments, k, v, layout=cache.head)

    def _attend(self, step: Step) -> None:
        given = step.arguments
        table = self.bundle.array(step, "distance_bias") if given["distance_bias"] else None
        cache = self._cache(given["owner"], given["keys"], given["cross"])
        self._read(step, cache, given["visibility"], "bias" if table else None, table)

    def _attend_disentangled(self, step: Step) -> None:
        given = step.arguments
        dim = given["q"].width // given["heads"]
        cache = self._passing_cache(Keys(given["heads"], dim, dim), "float32")
        self._write(cache, given["k"], given["v"])
        self._read(step, cache, FULL, "disentangled", self.bundle.array(step, "by_distance"))

    def _read(
        self, step: Step, cache: _Cache, visibility: Visibility, by_distance: attention.ByDistance, table: Array | None
    ) -> None:
        given, head = step.arguments, cache.head
        sharing = given["q"].width // head.key_dim // cache.heads
        size = max(TILE_ROWS, _GROUP_ROWS // sharing // 2 * 2)
        pooled = cache.role == "source" and not table and visibility == FULL
        groups = self.tables.groups(cache.role, given["rows"], size, pooled)
        split = self.tables.split(groups, _SPLIT_CAPACITY)
        self.scratch_bytes = max(self.scratch_bytes, attention.scratch_bytes(head, size * sharing))
        piece_bytes = _SPLIT_CAPACITY * cache.heads * sharing * attention.State.row_bytes(head)
        if piece_bytes not in self._constants:
            self._constants[piece_bytes] = allocate(piece_bytes)

        tables = groups, self.tables.pages(cache.role), split
        limits = (attention.UNLIMITED if n is None else min(n, attention.UNLIMITED) for n in astuple(visibility))
        query = (
            sharing,
            *limits,
            float(given["scale"]),
            *((table.address, table.width) if table else _ABSENT),
            given["q"],
        )
        ending = self._constants[piece_bytes].ctypes.data, int(given.get("partial", False)), step.output
        self._call(attention.attend, *tables, *cache.arguments, *query, *ending, layout=head, by_distance=by_distance)
        self._call(attention.join, groups, split, cache.heads, sharing, *ending, layout=head)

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
