"""Mapped weights as the PyTorch model holds them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fourfold.errors import CheckpointError
from fourfold.families.mapped import Bytes, Mapped, MappedWeights, stored_as
from fourfold.families.weights import Shapes, refuse_extra, refuse_missing


class Packed(Tensor):
    """A weight with a shape but no storage: its rows stay in the checkpoint's files, and are decoded as they are used.

    One stands for all of a layer's experts, so a model has a few objects for each layer however many experts it has.
    """

    mapped: Mapped
    rounds_inputs: bool  # whether what it multiplies is first rounded to eight bits, if it is quantised itself
    home: str  # the device that keeps a matrix's bytes once they have been used. The CPU keeps them in their file

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Packed], mapped: Mapped, shape: tuple[int, ...], *_: object) -> Packed:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=torch.device("cpu"))

    def __init__(self, mapped: Mapped, shape: tuple[int, ...], rounds_inputs: bool = True, home: str = "cpu") -> None:
        self.mapped, self.rounds_inputs, self.home = mapped, rounds_inputs, home
        self._experts: dict[int, Packed] = {}

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Packed:  # type: ignore[override]
        if function is not torch.ops.aten.detach.default:  # which is how a tensor becomes a parameter
            raise NotImplementedError(f"{function} needs the values of a packed weight. Use `projection.decoded`.")
        (weight,) = arguments
        return cls(weight.mapped, weight.shape, weight.rounds_inputs, weight.home)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed({self.mapped.format}, {list(self.shape)})"

    def expert(self, number: int) -> Packed:
        if number not in self._experts:
            mapped = replace(self.mapped, names=[self.mapped.names[number]])
            self._experts[number] = Packed(mapped, self.shape[1:], self.rounds_inputs, self.home)
        return self._experts[number]

    @cached_property
    def stored(self) -> list[Tensor]:
        """The bytes of a matrix's values, then of any scales."""
        return [_over(rows).to(self.home) for rows in (*self.mapped.values, *self.mapped.scales)]


def _over(rows: Bytes) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # and nothing writes to a weight
        return torch.from_numpy(rows)


def take(weights: MappedWeights, shapes: Shapes, is_leftover: Callable[[str], bool]) -> dict[str, Tensor]:
    """Every parameter that is stored, with none of its bytes read. One that is missing or misshapen is an error."""
    taken, explained = {}, set()
    for name, shape in shapes.items():
        if name not in weights:
            continue
        _require(weights, weights.layout(name)[0])
        mapped, stacked = weights[name], len(shape) > 2
        tensors = [each for stored in mapped.names for each in stored_as(stored, mapped.format, shape[stacked:])]
        _require(weights, [stored for stored, _, _ in tensors])
        for stored, dtype, size in tensors:
            if (found := weights.places[stored])[:2] != (dtype, size):
                raise CheckpointError(
                    f"{stored} in {weights.folder} is {found.dtype} {list(found.shape)}, but the config calls for "
                    f"{dtype} {list(size)}. Use the config that belongs to these weights."
                )
            explained.add(stored)
        taken[name] = Packed(mapped, shape) if stacked or mapped.quantised else _floats(mapped).view(shape)
    refuse_extra(weights.folder, [name for name in weights.places if name not in explained and not is_leftover(name)])
    return taken


def _require(weights: MappedWeights, names: list[str]) -> None:
    refuse_missing(weights.folder, [name for name in names if name not in weights.places])


def _floats(mapped: Mapped) -> Tensor:
    (rows,), dtype = mapped.values, getattr(torch, mapped.format)
    return _over(rows.copy() if rows.ctypes.data % dtype.itemsize else rows).view(dtype)
