"""One input, and where it came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

# The same meaning goes by several names: the first of a group that a file has is used.
Wanted = Sequence[Sequence[str]]


@dataclass(slots=True)
class Row:
    place: str  # "reviews.csv, line 7"
    columns: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it cannot be used
    original: Any = None  # a JSON line, or a Parquet (batch, index): these are copied to the output exactly
    result: dict[str, Any] = field(default_factory=dict)


def find_column(names: Sequence[str], columns: Iterable[str]) -> str | None:
    """The first of `names` among the columns. Case and surrounding spaces matter only where they tell two apart."""
    columns = list(columns)
    for name in names:
        if name in columns:
            return name
        for column in columns:
            if column.strip().casefold() == name.strip().casefold():
                return column
    return None


def listed(columns: Iterable[str], limit: int = 20) -> str:
    shown = [repr(column[:40]) for column in columns]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")
