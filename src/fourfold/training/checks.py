"""Checks of the options that training and conversion both take. Each has the option's name and its value."""

from __future__ import annotations

import os
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

from fourfold.engine.inputs import is_integer
from fourfold.errors import InputError, shown
from fourfold.tasks.arguments import describe
from fourfold.tasks.loading import MOST_THREADS

Check = Callable[[str, Any], Any]

_MOST = 1e6


def number(bounds: str, within: Callable[[Any], bool]) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or not within(value):
            raise InputError(f"{name} must be a number {bounds}, not {shown(value)}.")
        return float(value)

    return check


def whole(least: int, most: int, multiple: int = 1) -> Check:
    def check(name: str, value: Any) -> int:
        if not is_integer(value) or not least <= value <= most or value % multiple:
            kind = f"a multiple of {multiple}" if multiple > 1 else "a whole number"
            raise InputError(f"{name} must be {kind} from {least:,} to {most:,}, not {shown(value)}.")
        return int(value)

    return check


positive = number("above 0, up to a million", lambda value: 0 < value <= _MOST)
threads = whole(1, MOST_THREADS)


def path(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"{name} must be a path, not {describe(value)}.")
    return Path(os.path.expanduser(text))  # Path's own raises for a user who is not known
