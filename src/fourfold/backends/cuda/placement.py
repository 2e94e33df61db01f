"""Puts each weight on the GPU once, in the form that the op which reads it takes."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from fourfold.backends.cuda.weights import Matrix, Stored, bits_of, quantize, stack
from fourfold.backends.plan import Weight
from fourfold.families.packed import Packed
from fourfold.model import Transformer

# Gives a weight in the form that one argument of one op takes.
Placer = Callable[[Weight, str, str], Any]

_NARROW = {("linear", "weight"), ("linear", "bias"), ("lookup", "table"), ("lookup_or_first", "table")}


def packed_bytes(model: Transformer) -> int:
    """Of the weights that are used as their files store them, less the tables, which never leave those files."""
    weights = (weight for name, weight in model.named_parameters() if not name.endswith(".engram.table"))
    return sum(weight.mapped.size for weight in weights if isinstance(weight, Packed))


class Placement:
    def __init__(self, location: torch.device, precision: str, dtype: torch.dtype) -> None:
        self._location, self._precision, self._dtype = location, precision, dtype
        self._placed: dict[tuple[str, object], Any] = {}

    def of(self, tensors: Mapping[str, Tensor], kernels: Container[str]) -> Placer:
        return lambda weight, op, argument: self._place(weight.name, tensors[weight.name], op, argument, op in kernels)

    def _place(self, name: str, tensor: Tensor, op: str, argument: str, has_kernel: bool) -> Any:
        """Tables and operands of products take the model's precision. Norms and score biases stay float32."""
        if ".adapter." in name:  # never quantised, and freed with its program
            return Matrix(self._moved(tensor, self._dtype), tensor.shape[1])
        if isinstance(tensor, Packed):
            tensor.rounds_inputs = self._precision != "float32"
            return self._once(name, Stored, lambda: stack(tensor, self._location)) if has_kernel else tensor
        if (op, argument) == ("engram_rows", "table"):  # of which a token reads a few rows
            return tensor
        multiplied = (op, argument) == ("linear", "weight")
        if multiplied and (bits := bits_of(name, self._precision)):
            return self._once(name, bits, lambda: quantize(tensor, bits, self._location))
        narrow = (op, argument) in _NARROW or op == "experts"
        dtype = self._dtype if narrow else tensor.dtype if op == "project" else torch.float32
        # An adapted model is captured on shapes alone, whose dtype says nothing.
        moved = self._once(name, op if op == "project" else dtype, lambda: self._moved(tensor, dtype))
        if op in ("project", "experts") and has_kernel:
            return Stored(moved.view(-1, *moved.shape[-2:]), moved.shape[-1])
        return Matrix(moved, moved.shape[1]) if multiplied else moved

    def _once(self, name: str, form: object, make: Callable[[], Any]) -> Any:
        if (name, form) not in self._placed:
            self._placed[name, form] = make()
        return self._placed[name, form]

    def _moved(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().to(self._location).to(dtype).contiguous()
