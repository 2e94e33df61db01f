"""Writing keys and values to pages, and attention over them."""

from dataclasses import astuple, dataclass
from typing import Any

from fourfold.backends.base import KVFormat
from fourfold.backends.cpu.bundle import Array
from fourfold.backends.cpu.kernels import attention, packed, pages
from fourfold.backends.cpu.kernels.codes import plain_dot
from fourfold.backends.cpu.kernels.dots import TILE_ROWS, dot_for
from fourfold.backends.cpu.kernels.softmax import ByDistance, State
from fourfold.backends.cpu.kernels.tables import Field, Role
from fourfold.backends.cpu.layout import HeadLayout
from fourfold.backends.cpu.lowering.core import ABSENT, Lowering, PassingPages, lowers
from fourfold.backends.cpu.memory import allocate
from fourfold.backends.plan import Step, Value
from fourfold.spec import FULL, Keys, Visibility
from fourfold.spec.packing import PACKINGS

_GROUP_ROWS = 48  # of one attention task: each block of keys is read from L1 or L2 that many times


@dataclass(frozen=True)
class _Cache:
    role: Role
    head: HeadLayout
    heads: int
    passing_pages: Value | None
    pool: int | PassingPages
    offset: int
    page_bytes: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.passing_pages, self.pool, self.offset, self.page_bytes, self.heads


def _cache(lowering: Lowering, owner: str, keys: Keys, cross: bool = False) -> _Cache:
    role, pool = lowering.place(owner)
    if role == Role.PASSING:
        # These never leave the processor's cache, so they are narrowed only where that multiplies faster.
        kv = lowering.target.format_for(pool.kv)
        if kv in PACKINGS:
            kv = "int16" if plain_dot(lowering.target).integer else "float32"
        dot = dot_for(kv, lowering.target)
        faster = dot.parts == 1 and (keys.key_dim >= 64 or not dot.integer)
        return _passing_cache(lowering, keys, kv if faster else "float32")
    head, role = HeadLayout.of(keys, pool.kv, pool.window), Role.SOURCE if cross else role
    return _Cache(role, head, keys.heads, None, pool.address, pool.offsets[owner], pool.page_bytes)


def _passing_cache(lowering: Lowering, keys: Keys, kv: KVFormat) -> _Cache:
    head = HeadLayout(kv, keys.key_dim, keys.value_dim)
    lowering.passing_page_bytes = max(lowering.passing_page_bytes, keys.heads * head.bytes)
    return _Cache(
        Role.PASSING, head, keys.heads, lowering.field(Field.PASSING_PAGES), PassingPages(), 0, keys.heads * head.bytes
    )


@lowers("store")
def _store(lowering: Lowering, step: Step) -> None:
    given = step.arguments
    _write(lowering, _cache(lowering, given["owner"], given["keys"]), given["k"], given["v"])


def _write(lowering: Lowering, cache: _Cache, k: Value, v: Value) -> None:
    groups, _ = lowering.groups(cache.role, k.rows, _GROUP_ROWS, writing=True)
    kernel = packed.store_packed if cache.head.packing else pages.store
    lowering.call(kernel, groups, lowering.rows(k.rows), *cache.arguments, k, v, layout=cache.head)


@lowers("attend")
def _attend(lowering: Lowering, step: Step) -> None:
    given = step.arguments
    table = lowering.bundle.array(step, "distance_bias") if given["distance_bias"] else None
    cache = _cache(lowering, given["owner"], given["keys"], given["cross"])
    _read(lowering, step, cache, given["visibility"], "bias" if table else None, table)


@lowers("attend_disentangled")
def _attend_disentangled(lowering: Lowering, step: Step) -> None:
    given = step.arguments
    dim = given["q"].width // given["heads"]
    cache = _passing_cache(lowering, Keys(given["heads"], dim, dim), "float32")
    _write(lowering, cache, given["k"], given["v"])
    _read(lowering, step, cache, FULL, "disentangled", lowering.bundle.array(step, "by_distance"))


def _read(
    lowering: Lowering, step: Step, cache: _Cache, visibility: Visibility, by_distance: ByDistance, table: Array | None
) -> None:
    given, head = step.arguments, cache.head
    sharing = given["q"].width // head.key_dim // cache.heads
    size = max(TILE_ROWS, _GROUP_ROWS // sharing // 2 * 2)
    pooled = cache.role == Role.SOURCE and not table and visibility == FULL
    groups, most = lowering.groups(cache.role, given["rows"], size, pooled)
    lowering.need_scratch(attention.scratch_bytes(head, size * sharing))
    piece_bytes = attention.SPLIT_CAPACITY * cache.heads * sharing * State.row_bytes(head)
    if piece_bytes not in lowering.constants:
        lowering.constants[piece_bytes] = allocate(piece_bytes)

    behind, ahead = (attention.UNLIMITED if n is None else min(n, attention.UNLIMITED) for n in astuple(visibility))
    query = (
        sharing,
        behind,
        ahead,
        float(given["scale"]),
        *((table.address, table.width) if table else ABSENT),
        given["q"],
    )
    ending = lowering.constants[piece_bytes].ctypes.data, int(given.get("partial", False)), step.output
    lowering.call(
        attention.attend, groups, most, *cache.arguments, *query, *ending, layout=head, by_distance=by_distance
    )
    lowering.call(attention.join, groups, most, cache.heads, sharing, behind, *ending, layout=head)
