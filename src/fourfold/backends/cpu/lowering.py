"""Turns each step of a plan into calls of kernels. A method's name is that of the op it handles."""

from dataclasses import astuple, dataclass, field
from itertools import count
from typing import Any

import numpy as np

from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.bundle import Array, Bundle
from fourfold.backends.cpu.compiler import Generator
from fourfold.backends.cpu.kernels import attention, inputs, matmul, pages, rowwise, tables
from fourfold.backends.cpu.kernels.dots import TILE_ROWS, dot_for
from fourfold.backends.cpu.kernels.pages import HeadLayout
from fourfold.backends.cpu.kernels.softmax import ByDistance, State
from fourfold.backends.cpu.kernels.tables import SPLIT_CAPACITY, Field, Role
from fourfold.backends.cpu.language import round_up
from fourfold.backends.cpu.memory import allocate
from fourfold.backends.cpu.pool import Pool
from fourfold.backends.cpu.target import Target
from fourfold.backends.plan import Plan, Step, Value
from fourfold.batch import Rows
from fourfold.spec import FULL, Keys, Visibility

_GROUP_ROWS = 48  # of one attention task: each block of keys is read from L1 or L2 that many times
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
    matrix: tuple[int, ...] = ()  # of weights, for waiting threads to fetch: address, banks, strips, bytes of a strip


@dataclass(frozen=True)
class Fallback:
    """A step that has no kernel, and runs in PyTorch."""

    step: Step
    views: dict[Value, View]


@dataclass(frozen=True)
class _Cache:
    role: Role
    head: HeadLayout
    heads: int
    passing_pages: Value | None
    offset: int
    page_bytes: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.passing_pages, PassingPages() if self.passing_pages else 0, self.offset, self.page_bytes, self.heads


class Lowering:
    def __init__(self, plan: Plan, bundle: Bundle, pool: Pool, target: Target) -> None:
        self.bundle, self.pool, self.target = bundle, pool, target
        self.calls: list[Call | Fallback] = []
        self.scratch_bytes = 4096
        self.passing_page_bytes = 0
        self._views: dict[Value, View] = {}
        self._constants: dict[Any, np.ndarray] = {}
        self.tables: list[Value] = []
        self._made: dict[Any, Any] = {}
        self._temporaries = count(-1, -1)
        for step in plan:
            getattr(self, f"_{step.op}", self._fall_back)(step)
        self.result = plan[-1].output and self._view(plan[-1].output)

    def _view(self, value: Value | None) -> Any:
        return self._views.get(value, View(value)) if value else _ABSENT

    def _weight(self, step: Step, argument: str) -> int:
        return self.bundle.array(step, argument).address if step.arguments.get(argument) else 0

    def _call(
        self, kernel: Generator, *arguments: Any, work: int = 0, matrix: tuple[int, ...] = (), **options: Any
    ) -> None:
        viewed = [self._view(item) if item is None or isinstance(item, Value) else item for item in arguments]
        self.calls.append(Call(kernel, viewed, options, work, matrix))

    def _field(self, name: str | Field) -> Value:
        """The table of a batch's field. That of a kind of rows has an item for each."""
        which = Field[name.upper()] if isinstance(name, str) else name
        if which not in self._made:
            self._made[which] = self._table("tokens", 1)
            self._call(tables.field, int(which), self._made[which])
        return self._made[which]

    def _groups(self, role: Role, rows: Rows, size: int, pooled: bool = False) -> tuple[Value, Value]:
        key = int(role), int(rows == "read"), size, int(pooled)
        if key not in self._made:
            self._made[key] = self._table("tokens", pages.Group.WORDS), self._table("sequences", 2)
            self._call(tables.groups, *key, *self._made[key])
        return self._made[key]

    def _table(self, rows: Rows, words: int) -> Value:
        self.tables.append(self._temporary(rows, 1 + words))
        return self.tables[-1]

    def _temporary(self, rows: Rows, width: int) -> Value:
        return Value(next(self._temporaries), rows, width)

    def _rowwise(self, kernel: Generator, step: Step, *arguments: Any, **options: Any) -> None:
        out = step.output
        assert out
        self._call(kernel, self._field(out.rows), out.width, *arguments, out, **options)

    def _fall_back(self, step: Step) -> None:
        values = [*step.uses(Value), *filter(None, [step.output])]
        self.calls.append(Fallback(step, {value: self._view(value) for value in values}))

    def _columns(self, step: Step) -> None:
        assert step.output
        whole = self._view(step.arguments["x"])
        self._views[step.output] = View(whole.value, whole.start + step.arguments["start"])

    def _lookup(self, step: Step) -> None:
        given, table = step.arguments, self.bundle.array(step, "table")
        ids, width = self._field(given["by"]), given["table"].shape[1]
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
        prepared = self._temporary(out.rows, (inputs.HEADER + dot.input_bytes(padded)) // 4)
        balance = self.bundle.array(step, "weight", "balance").address if dot.integer else 0
        rows, norm = self._field(out.rows), self._norm(step, "norm_weight", "norm_bias")
        self.scratch_bytes = max(self.scratch_bytes, 8 * padded)
        self._call(inputs.prepare, rows, x.width, x, *norm, balance, prepared, precision=precision)
        arguments = rows, prepared, strips.address, padded // dot.depth, out.width, given.get("addend"), out
        options = {"precision": precision, "activation": given.get("activation"), "gated": given.get("gated", False)}
        matrix = strips.address, matmul.BANKS, *matmul.extent(out.width, padded // dot.depth, given.get("gated", False))
        self._call(matmul.matmul, *arguments, work=x.width * given["weight"].shape[0], matrix=matrix, **options)

    def _rotation(self, step: Step) -> None:
        rotary = step.arguments["rotary"]
        frequencies = self._constants.setdefault(rotary, np.array(rotary.frequencies, np.float32))
        arguments = frequencies.ctypes.data, len(frequencies), float(rotary.scale), step.output
        self._call(rowwise.rotation, self._field("positions"), *arguments)

    def _rotate(self, step: Step) -> None:
        given = step.arguments
        self._rowwise(
            rowwise.rotate, step, given["head_dim"], given["rotation"].width // 2, given["x"], given["rotation"]
        )

    def _cache(self, owner: str, keys: Keys, cross: bool = False) -> _Cache:
        if owner not in self.pool.offsets:
            # These never leave the processor's cache, so they are narrowed only where that multiplies faster.
            dot = dot_for(self.pool.kv, self.target)
            faster = dot.parts == 1 and (keys.key_dim >= 64 or not dot.integer)
            return self._passing_cache(keys, self.pool.kv if faster else "float32")
        head = HeadLayout(self.pool.kv, keys.key_dim, keys.value_dim)
        return _Cache(
            Role.SOURCE if cross else Role.OWN, head, keys.heads, None, self.pool.offsets[owner], self.pool.page_bytes
        )

    def _passing_cache(self, keys: Keys, kv: KVFormat) -> _Cache:
        head = HeadLayout(kv, keys.key_dim, keys.value_dim)
        self.passing_page_bytes = max(self.passing_page_bytes, keys.heads * head.bytes)
        return _Cache(Role.PASSING, head, keys.heads, self._field(Field.PASSING_PAGES), 0, keys.heads * head.bytes)

    def _store(self, step: Step) -> None:
        given = step.arguments
        self._write(self._cache(given["owner"], given["keys"]), given["k"], given["v"])

    def _write(self, cache: _Cache, k: Value, v: Value) -> None:
        groups, _ = self._groups(cache.role, "tokens", _GROUP_ROWS)
        self._call(pages.store, groups, self._field("tokens"), *cache.arguments, k, v, layout=cache.head)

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
        self, step: Step, cache: _Cache, visibility: Visibility, by_distance: ByDistance, table: Array | None
    ) -> None:
        given, head = step.arguments, cache.head
        sharing = given["q"].width // head.key_dim // cache.heads
        size = max(TILE_ROWS, _GROUP_ROWS // sharing // 2 * 2)
        pooled = cache.role == Role.SOURCE and not table and visibility == FULL
        groups, split = self._groups(cache.role, given["rows"], size, pooled)
        self.scratch_bytes = max(self.scratch_bytes, attention.scratch_bytes(head, size * sharing))
        piece_bytes = SPLIT_CAPACITY * cache.heads * sharing * State.row_bytes(head)
        if piece_bytes not in self._constants:
            self._constants[piece_bytes] = allocate(piece_bytes)

        limits = (attention.UNLIMITED if n is None else min(n, attention.UNLIMITED) for n in astuple(visibility))
        query = (
            sharing,
            *limits,
            float(given["scale"]),
            *((table.address, table.width) if table else _ABSENT),
            given["q"],
        )
        ending = self._constants[piece_bytes].ctypes.data, int(given.get("partial", False)), step.output
        self._call(
            attention.attend, groups, split, *cache.arguments, *query, *ending, layout=head, by_distance=by_distance
        )
        self._call(attention.join, groups, split, cache.heads, sharing, *ending, layout=head)

    def _merge(self, step: Step) -> None:
        assert step.output
        parts, heads = step.arguments["parts"], step.arguments["heads"]
        denominators = Pointers(tuple(View(part, part.width - heads) for part in parts))
        rows, start = self._field(step.output.rows), 0
        for part in parts:
            dim, out = part.width // heads - 1, View(step.output, start)
            self._call(rowwise.merge, rows, heads, dim, part, denominators, out, parts=len(parts))
            start += heads * dim

    def _pool(self, step: Step) -> None:
        assert step.output
        x = step.arguments["x"]
        for index, pooling in enumerate(step.arguments["poolings"]):
            self._call(
                rowwise.pool, self._field("sequences"), x.width, x, View(step.output, index * x.width), pooling=pooling
            )
