"""A checkpoint's tensors, found by our names through its family's table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fourfold.errors import CheckpointError
from fourfold.families import files
from fourfold.families.family import Family
from fourfold.spec import Attention, Keys, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]
Join = Callable[[list["Tensor"]], "Tensor"]  # makes one parameter of several stored tensors, in place of `torch.cat`


def projections(spec: ModelSpec) -> dict[str, tuple[int, list[int]]]:
    """Each Linear of the model: the width of its input, and of each output that it computes side by side.

    A part that has other Linears than the one that it stands in for states them, in a method of this name.
    """

    def key_value(keys: Keys) -> list[int]:
        return [keys.heads * keys.key_dim, keys.heads * keys.value_dim]

    def add(name: str, attention: Attention) -> None:
        queries = [attention.heads * source.keys.key_dim for source in attention.sources]
        found[f"{name}.input"] = spec.width, queries + (key_value(attention.own.keys) if attention.own else [])
        found[f"{name}.output"] = attention.heads * sum(s.keys.value_dim for s in attention.sources), [spec.width]

    def add_stated(name: str, part: object) -> None:
        if stated := getattr(part, "projections", None):
            found.update({f"{name}.{linear}": widths for linear, widths in stated(spec.width).items()})

    found = {f"memories.{i}.input": (spec.width, key_value(memory.keys)) for i, memory in enumerate(spec.memories)}
    for index, memory in enumerate(spec.memories):
        add_stated(f"memories.{index}", memory)
    for stack_name, stack in spec.stacks.items():
        add_stated(f"{stack_name}.embedding", stack.embedding)
        add_stated(f"{stack_name}.norm", stack.norm)
        for index, layer in enumerate(stack.layers):
            name, inner = f"{stack_name}.layers.{index}", layer.feed_forward.width
            add(f"{name}.attention", layer.attention)
            if stack.relative_positions and not stack.relative_positions.shared:
                found[f"{name}.attention.position_input"] = spec.width, found[f"{name}.attention.input"][1][:2]
            if layer.cross_attention:
                add(f"{name}.cross_attention", layer.cross_attention)
            found[f"{name}.feed_forward.input"] = spec.width, [inner] * (2 if layer.feed_forward.gated else 1)
            found[f"{name}.feed_forward.output"] = inner, [spec.width]
            add_stated(name, layer)
            add_stated(f"{name}.attention", layer.attention)
            add_stated(f"{name}.feed_forward", layer.feed_forward)
    return found


def refuse_missing(folder: Path, names: list[str]) -> None:
    if names:
        raise CheckpointError(
            f"{folder} lacks weights that its config calls for: {listed(names)}. "
            "Download or save it again, with the config that belongs to it."
        )


def refuse_extra(folder: Path, names: list[str]) -> None:
    if names:
        raise CheckpointError(
            f"{folder} holds weights that its config has no place for: {listed(names)}. "
            "Check the config's sizes and architectures, or remove them if they are not needed."
        )


def listed(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class Stored:
    """The tensors in a model's folder, and in those of the Dense modules that follow its pooling."""

    def __init__(self, family: Family, folder: Path, dense_folders: Sequence[Path] = ()) -> None:
        self.family, self.folder = family, folder
        self.tensors: dict[str, Tensor] = {}
        self.names: dict[str, str] = {}  # plain to stored
        self._read(folder, "")
        for index, dense in enumerate(dense_folders):
            self._read(dense, f"{dense.name}/")
            names = {**(self.family.names or {}), f"heads.embedding.{index}": f"{dense.name}/linear"}
            self.family = replace(self.family, names=names)

    def _read(self, folder: Path, prefix: str) -> None:
        for path in files.weight_files(folder):
            for name, tensor in files.read_tensors(path).items():
                if (plain := self.family.plain(prefix + name)) in self.names:
                    raise CheckpointError(f"{folder} stores {name} twice, as {self.names[plain]} too. Remove one.")
                self.names[plain], self.tensors[prefix + name] = prefix + name, tensor

    def _choices(self, names: list[str]) -> list[str]:
        return [self.names[plain] for plain in map(self.family.plain, names) if plain in self.names]

    def find(self, parameter: str) -> list[str]:
        """The stored tensors that one of our parameters is made of, leaving out any that are missing."""
        return [name for part in self.family.stored(parameter) for name in self._choices(part)[:1]]

    def has_own(self, parameter: str) -> bool:
        """Whether a matrix that may be tied to the token table is stored with other values."""
        own, table = self.find(parameter), self.find("tokens")
        if not own or not table or own == table:
            return False
        return not self.tensors[own[0]].equal(self.tensors[table[0]].to(self.tensors[own[0]].dtype))

    def take(self, spec: ModelSpec, shapes: Shapes, join: Join | None = None) -> dict[str, Tensor]:
        """Every parameter. Each stored tensor must be one of them, a copy of one, or a known leftover."""
        import torch

        linears, table = projections(spec), self.find("tokens")
        weights: dict[str, Tensor] = {}
        missing: list[str] = []
        explained: set[str] = set()
        for name, shape in shapes.items():
            parts, found = self.family.stored(name), self.find(name)
            explained.update(stored for part in parts for stored in self._choices(part))
            if name != "tokens" and found and found == table:  # not tied, so one tensor cannot serve as both
                missing.append(self.family.stored("tokens")[0][0])
            elif len(found) == len(parts):
                module = name.rpartition(".")[0]
                rows = linears[module][1] if len(parts) > 1 else shape[:1]
                transposed = self.family.transposed and module in linears
                pieces = [self._piece(s, (n, *shape[1:]), transposed) for s, n in zip(found, rows, strict=True)]
                weights[name] = (join or torch.cat)(pieces) if len(pieces) > 1 else pieces[0].contiguous()
            elif name in self.family.computed:
                weights[name] = self.family.computed[name](*shape)
            else:
                missing += [part[0] for part in parts if not self._choices(part)]
        refuse_missing(self.folder, missing)
        refuse_extra(self.folder, [n for n in self.tensors if n not in explained and not self.family.is_leftover(n)])
        return weights

    def _piece(self, stored: str, shape: tuple[int, ...], transposed: bool) -> Tensor:
        tensor, shape = self.tensors[stored], shape[::-1] if transposed else shape
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise CheckpointError(
                f"{stored} in {self.folder} is stored as {tensor.dtype}. Quantised checkpoints are not supported: "
                "load the original, with precision='int8' if it should be small."
            )
        files.refuse_not_finite(f"{stored} in {self.folder}", tensor)
        if len(shape) == 1 and tensor.shape == (1, *shape):  # BART's final_logits_bias
            return tensor[0]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{stored} in {self.folder} has shape {list(tensor.shape)}, but the config calls for {list(shape)}. "
                "Use the config that belongs to these weights."
            )
        return tensor.t() if transposed else tensor
