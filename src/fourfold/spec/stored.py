"""Specs as JSON, which checkpoints and plans store."""

from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

_TYPES: dict[str, type] = {}
_MECHANISMS = ("deepseek", "gemma", "latent")  # modules of parts that few models have, and that a start need not define


@dataclass(frozen=True)
class Part:
    """Frozen data that is stored under the name of its class, so that name and its fields' must never change."""

    def __init_subclass__(cls) -> None:
        assert _TYPES.setdefault(cls.__name__, cls) is cls, f"two parts are named {cls.__name__}"


def to_json(value: Any) -> Any:
    """A spec, or any part of one, as plain JSON data."""
    if isinstance(value, Part):
        return {"type": type(value).__name__} | {f.name: to_json(getattr(value, f.name)) for f in fields(value)}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    return value


def from_json(data: Any) -> Any:
    """The inverse of `to_json`. A field that the data lacks takes its default."""
    if isinstance(data, dict):
        items = {key: from_json(item) for key, item in data.items() if key != "type"}
        return _part_named(data["type"])(**items) if "type" in data else items
    if isinstance(data, list):
        return tuple(from_json(item) for item in data)
    return data


def _part_named(name: str) -> type:
    for module in () if name in _TYPES else _MECHANISMS:
        import_module(f"fourfold.spec.{module}")
    return _TYPES[name]
