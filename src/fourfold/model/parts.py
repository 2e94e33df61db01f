"""How a part of a spec becomes a module, and what the modules of one pass share."""

from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

from torch import Tensor

from fourfold import spec
from fourfold.batch import Batch, Rows
from fourfold.model import ops
from fourfold.model.cache import KVCache


@singledispatch
def build(part: spec.Part, *arguments: Any) -> Any:
    """The module that `builds` names for this kind of part, or else for the kind that it stands in for."""
    raise NotImplementedError(f"No module builds {type(part).__name__}.")


def builds(kind: type[spec.Part]) -> Any:
    return build.register(kind)


@dataclass
class Context:
    batch: Batch
    cache: KVCache
    rows: Rows = "tokens"  # those of the hidden state
    carried: dict[str, Tensor] = field(default_factory=dict)  # what else layers hand on, with the same rows
    noted: dict[str, tuple[Tensor, Rows]] = field(default_factory=dict)  # left as they were, for the drafter
    distance_bias: Tensor | None = None
    relative_positions: Tensor | None = None
    _rotations: dict[tuple[spec.Rotary, Rows], Tensor] = field(default_factory=dict)

    def narrow(self, rows: Rows, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Go on with fewer rows: of these tensors, and of those that are carried."""
        among, self.rows = self.rows, rows
        if rows == among:
            return tensors
        self.carried = {name: ops.select(x, self.batch, rows, among) for name, x in self.carried.items()}
        return tuple(ops.select(x, self.batch, rows, among) for x in tensors)

    def rotation(self, like: Tensor, rotary: spec.Rotary) -> Tensor:
        if (key := (rotary, self.rows)) not in self._rotations:
            self._rotations[key] = ops.rotation(like, self.batch, rotary, self.rows)
        return self._rotations[key]

    def rotate(self, x: Tensor, keys: spec.Keys) -> Tensor:
        return ops.rotate(x, self.rotation(x, keys.rotary), keys.key_dim) if keys.rotary else x

    def store(self, k: Tensor, v: Tensor, owner: str, keys: spec.Keys) -> None:
        ops.store(k, v, self.batch, self.cache, owner, keys, self.rows)
