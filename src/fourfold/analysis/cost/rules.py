"""What each op does to a batch: its multiplications, and how much of its weights and caches it touches.

Only products of matrices are counted, as PyTorch's FLOP counter does. Unlike that counter, attention counts only the
pairs that its mask allows, which are those that the kernels compute.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fourfold.backends.plan import Step
from fourfold.batch import PAGE_TOKENS, Batch, Rows, Span, pages_for
from fourfold.errors import Error
from fourfold.spec import FULL, Visibility


@dataclass(frozen=True)
class Work:
    products: int = 0  # multiplications by weights
    attention: int = 0  # multiplications by keys and values
    shares: dict[str, float] = field(default_factory=dict)  # by argument, of the weights that it reads in part
    cached: dict[str, float] = field(default_factory=dict)  # by owner, the positions read or written
    looks_up: bool = False  # whether its weights are tables, which it takes rows from
    role: str = ""  # what it tells of its layer, in a word or two


_NONE = Work()

Rule = Callable[[Step, Batch], Work]
R = TypeVar("R", bound=Rule)
RULES: dict[str, Rule] = {}


def costs(*ops: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def work_of(step: Step, batch: Batch) -> Work:
    if step.op not in RULES:
        raise Error(f"There is no rule for what the op {step.op!r} costs. Add one in fourfold/analysis/cost.")
    return RULES[step.op](step, batch)


def rows_of(step: Step) -> Rows:
    return step.output.rows if step.output else step.arguments["rows"]


def row_count(step: Step, batch: Batch) -> int:
    return sum(batch.lengths(rows_of(step)))


@costs("activate", "add", "bias_by_distance", "columns", "merge", "normalize", "pool", "rotate", "rotation", "select")
@costs("concatenate", "multiply", "ones")
def elementwise(step: Step, batch: Batch) -> Work:
    return _NONE


@costs("lookup", "lookup_or_first")
def _lookup(step: Step, batch: Batch) -> Work:
    return Work(shares={"table": min(1, row_count(step, batch) / step.arguments["table"].shape[0])}, looks_up=True)


@costs("linear", "project")
def _linear(step: Step, batch: Batch) -> Work:
    return Work(products=row_count(step, batch) * math.prod(step.arguments["weight"].shape))


@costs("store")
def _store(step: Step, batch: Batch) -> Work:
    return Work(cached={step.arguments["owner"]: row_count(step, batch)})


@costs("attend")
def _attend(step: Step, batch: Batch) -> Work:
    given = step.arguments
    keys, visibility, cross = given["keys"], given["visibility"], given["cross"]
    pairs, positions = seen(batch, given["rows"], visibility, given["owner"], cross)
    width = given["q"].width // keys.key_dim * (keys.key_dim + keys.value_dim)
    role = "cross" if cross else sight(visibility)
    return Work(attention=pairs * width, cached={given["owner"]: positions}, role=role)


@costs("attend_disentangled")
def _attend_disentangled(step: Step, batch: Batch) -> Work:
    """Each pair has two more scores, against its distance."""
    pairs, _ = seen(batch, step.arguments["rows"], FULL)
    return Work(attention=4 * pairs * step.arguments["q"].width, role="bidirectional, disentangled")


def sight(visibility: Visibility) -> str:
    behind, ahead = visibility.behind, visibility.ahead
    if ahead is None or ahead > 0:
        return "bidirectional" if behind is None else f"window ±{behind}"
    if behind is None:
        return "distant" if ahead else "causal"
    return "earlier token" if ahead else f"window {behind + 1}"


def seen(batch: Batch, rows: Rows, visibility: Visibility, owner: str = "", cross: bool = False) -> tuple[int, float]:
    """The pairs of a query and a key that it may see, and the positions that any query sees."""
    pairs = positions = 0
    tables = []
    windowed = visibility.behind is not None
    for span in batch.spans:
        if queries := span.positions(rows):
            length = span.source_length if cross else span.stop
            floor = span.floor(owner) if windowed else 0
            ahead, behind = (length + span.stop if n is None else n for n in (visibility.ahead, visibility.behind))
            pairs += clamped_sum(queries, ahead + 1, floor, length) - clamped_sum(queries, -behind, floor, length)
            positions += max(0, min(length, queries.stop + ahead) - max(floor, queries.start - behind))
            tables.append(() if windowed else _pages(span, cross)[: pages_for(length)])
    return pairs, positions - PAGE_TOKENS * _repeats(tables) if len(tables) > 1 else positions


def _pages(span: Span, cross: bool) -> Sequence[int]:
    return span.source_pages if cross else span.pages


def _repeats(tables: list[Sequence[int]]) -> int:
    """Sequences that share a page read it once. A last page that is part full is left out."""
    full = [table[:-1] for table in tables]
    return sum(map(len, full)) - len(set().union(*full))


def clamped_sum(numbers: range, shift: int, low: int, high: int) -> int:
    """`sum(min(max(number + shift, low), high) for number in numbers)`, in constant time."""
    start, stop = numbers.start + shift, numbers.stop + shift
    first = min(max(start, low), stop)
    last = max(min(stop, high), first)
    return (first - start) * low + (first + last - 1) * (last - first) // 2 + (stop - last) * high
