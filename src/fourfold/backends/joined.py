"""A weight that is several stored tensors, such as queries, keys and values, and takes no memory until it is used."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Joined(Tensor):
    """As `torch.cat(parts)`, worked out afresh for each use. Joining them all at once would copy most of a model."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Joined], parts: list[Tensor]) -> Joined:
        shape, dtype = (sum(map(len, parts)), *parts[0].shape[1:]), torch.cat([part[:0] for part in parts]).dtype
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    def __init__(self, parts: list[Tensor]) -> None:
        self.parts = parts

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:  # which is how a tensor becomes a parameter
            return cls(arguments[0].parts)
        return function(*map(whole, arguments), **options or {})


def whole(item: Any) -> Any:
    """The same, with any `Joined` in it put together."""
    if isinstance(item, list):
        return list(map(whole, item))
    return torch.cat(item.parts) if isinstance(item, Joined) else item
