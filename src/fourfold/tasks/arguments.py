"""What callers pass, checked and put in one form: a list of items, and whether they gave one item or many."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar

import numpy as np

from fourfold.engine.inputs import is_integer
from fourfold.errors import InputError, shown

T = TypeVar("T")

Pair = tuple[str, str]
Text = str | list[int]  # words, or their token ids


def describe(value: object) -> str:
    return "None" if value is None else f"{type(value).__name__} {shown(value)}"


def count(name: str, value: Any, most: int = sys.maxsize) -> int:
    if not is_integer(value) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {shown(value)}.")
    if value > most:
        raise InputError(f"{name} can be at most {most:,}, not {shown(value)}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {shown(value)}.")
    return bool(value)


def choice(name: str, value: Any, allowed: Sequence[T]) -> T:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(str, allowed))}, not {shown(value)}.")
    return allowed[allowed.index(value)]


def only_known(call: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, 1)
            fix = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise InputError(f"{name} is not an option of {call}. {fix}")


def string(value: object, name: str = "The text") -> str:
    if not isinstance(value, str):
        fix = " Decode it first." if isinstance(value, bytes | bytearray) else ""
        raise InputError(f"{name} must be a string, not {describe(value)}.{fix}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{name} has half of a surrogate pair ({value[error.start]!r}) at character {error.start}, "
                "which is not valid Unicode. Decode its source with the right encoding, or remove that character."
            ) from None
    return str.__str__(value)  # a plain str, for subclasses such as NumPy's


def strings(value: object, name: str = "The text") -> tuple[list[str], bool]:
    return _each(value, _listed(value), lambda item: string(item, name))


def strings_or_ids(value: object) -> tuple[list[Text], bool]:
    """A flat list of numbers is one input's token ids, which the engine checks."""
    items = _listed(value)
    if items and is_integer(items[0]) and not any(isinstance(item, str) for item in items):
        return [items], True
    return _each(value, items, lambda item: string(item) if (ids := _listed(item)) is None else ids)


def strings_or_pairs(value: object) -> tuple[list[str | Pair], bool]:
    """A tuple of strings is one pair, and a list of them is so many texts."""
    is_pair = isinstance(value, tuple) and len(value) > 0 and all(isinstance(item, str) for item in value)
    return _each(value, None if is_pair else _listed(value), _string_or_pair)


def _string_or_pair(value: object) -> str | Pair:
    parts = _listed(value)
    if parts is None:
        return string(value)
    if len(parts) != 2:
        raise InputError(f"A pair holds two texts, not {len(parts)}. Put separate texts in one flat list.")
    return string(parts[0]), string(parts[1])


def _listed(value: Any) -> list[Any] | None:
    """The items of a list, tuple, array or generator; None for a single value."""
    if isinstance(value, str | bytes | bytearray):
        return None
    if isinstance(value, Mapping | set | frozenset) or hasattr(
        value, "columns"
    ):  # would give its keys, or no fixed order
        raise InputError(f"A {type(value).__name__} cannot be used as input. Give a list of the texts in it.")
    if hasattr(value, "tolist"):  # NumPy, PyTorch and pandas
        value = value.tolist()
        return value if isinstance(value, list) else None
    return list(value) if isinstance(value, Iterable) else None


def _each(value: object, items: list[Any] | None, check: Callable[[object], T]) -> tuple[list[T], bool]:
    if items is None:
        return [check(value)], True
    checked: list[T] = []
    try:
        for item in items:
            checked.append(check(item))
    except InputError as error:
        error.index = len(checked)
        raise
    return checked, False


def size(name: str, value: object) -> int:
    """Bytes, given as a number or as text such as "500MB" or "2 GiB"."""
    text = str(value) if isinstance(value, str | np.number) else shown(value)
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if found:
        number, unit, binary = found.groups()
        if (total := int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))) > 0:
            return total
    raise InputError(f"{name} must be a size above 0, in bytes or such as '500MB' or '2GiB', not {describe(value)}.")
