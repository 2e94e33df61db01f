"""Results as strict JSON: no NaN, one line, and float32 in the nine digits that restore it exactly."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def to_json(value: Any) -> str:
    text = _dump(value)
    if text.isascii():
        return text
    # JSON allows these as they are, but many programs end a line at them.
    return text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def _dump(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and np.isfinite(value).all():
            return _vector_format(len(value)) % tuple(value.tolist())
        value = list(value) if value.ndim > 1 else value.tolist()
    with suppress(TypeError, ValueError):  # most values hold nothing that needs the slow way below
        return _encode(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_encode(str(key))}: {_dump(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_dump, value)) + "]"
    if isinstance(value, float):  # which is not finite
        return "null"
    return _encode(value.hex() if isinstance(value, bytes) else str(value))


@lru_cache(maxsize=4)
def _vector_format(length: int) -> str:
    return "[" + ", ".join(["%.9g"] * length) + "]"
