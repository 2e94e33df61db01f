"""Weights that are used where they lie, in the checkpoint's own files. Finding them needs no PyTorch.

The files are mapped read-only. safetensors' own loader maps them writable, which the system refuses for a file that is
larger than memory, and makes an object of every tensor.
"""

import json
import math
import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fourfold.errors import CheckpointError

Bytes = NDArray[np.uint8]
# "fp8" has a scale for each tile of BLOCK by BLOCK. "fp8_rows" and "fp4" have one for each BLOCK values of a row.
Format = Literal["fp8", "fp8_rows", "fp4", "bfloat16", "float16", "float32"]
Stored = tuple[str, str, tuple[int, ...]]  # a tensor's name, dtype and shape in its file

BLOCK = 32
QUANTISED: dict[Format, str] = {"fp8": "F8_E4M3", "fp8_rows": "F8_E4M3", "fp4": "I8"}
FLOATS: dict[Format, str] = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
ITEM_BYTES = {"F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "BF16": 2, "F16": 2, "F32": 4}

_LONGEST_HEADER = 100_000_000  # safetensors' own limit


def scale_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def stored_as(name: str, format: Format, shape: tuple[int, ...]) -> list[Stored]:
    """The tensors that hold one weight of this shape: its values, then any scales."""
    if format not in QUANTISED:
        return [(name, FLOATS[format], shape)]
    rows, columns = shape
    scales = -(-rows // BLOCK) if format == "fp8" else rows, columns // BLOCK
    values = rows, columns // 2 if format == "fp4" else columns
    return [(name, QUANTISED[format], values), (scale_name(name), "F8_E8M0", scales)]


class Place(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: Bytes
    start: int

    def rows(self) -> Bytes:
        """[rows, the bytes of a row]"""
        shape = math.prod(self.shape[:-1]), self.shape[-1] * ITEM_BYTES[self.dtype]
        return np.ndarray(shape, np.uint8, self.file, self.start)


def read_places(paths: Iterable[Path]) -> dict[str, Place]:
    """Every tensor of some safetensors files, of which only the headers are read."""
    places: dict[str, Place] = {}
    for path in paths:
        try:
            found = _read_header(path)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(
                f"{path} is truncated, damaged or not safetensors: {error}. Download it again."
            ) from error
        if twice := found.keys() & places.keys():
            raise CheckpointError(f"{path.parent} stores {min(twice)} twice. Remove one.")
        places |= found
    return places


def _read_header(path: Path) -> dict[str, Place]:
    with path.open("rb") as opened:
        file = np.frombuffer(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    first = 8 + int.from_bytes(file[:8].tobytes(), "little")
    if first > min(len(file), _LONGEST_HEADER):
        raise ValueError("it has no header")
    header, places = json.loads(file[8:first].tobytes()), {}
    header.pop("__metadata__", None)
    for name, about in header.items():
        dtype, shape, (start, stop) = about["dtype"], tuple(about["shape"]), about["data_offsets"]
        size = math.prod(shape) * ITEM_BYTES[dtype] if dtype in ITEM_BYTES else stop - start
        if (
            type(start) is not int
            or type(size) is not int
            or not 0 <= start <= start + size == stop <= len(file) - first
        ):
            raise ValueError(f"it does not hold all of {name}")
        places[name] = Place(dtype, shape, file, first + start)
    return places


@dataclass(frozen=True)
class Mapped:
    """One parameter: a matrix, or one for each expert. Each is an array of [rows, the bytes of a row]."""

    format: Format
    names: list[str]
    places: dict[str, Place]

    @cached_property
    def values(self) -> list[Bytes]:
        return [self.places[name].rows() for name in self.names]

    @cached_property
    def scales(self) -> list[Bytes]:
        return [self.places[scale_name(name)].rows() for name in self.names] if self.quantised else []

    @property
    def size(self) -> int:
        """In bytes."""
        first = replace(self, names=self.names[:1])
        return len(self.names) * sum(rows.size for rows in first.values + first.scales)

    @property
    def quantised(self) -> bool:
        return self.format in QUANTISED


class MappedWeights:
    """A checkpoint's weights, by the names of our parameters."""

    def __init__(self, paths: list[Path], layout: Callable[[str], tuple[list[str], Format]]) -> None:
        """`layout` gives a parameter's stored names, none if it is computed, and the format that they usually have."""
        self.folder, self.places, self.layout = paths[0].parent, read_places(paths), layout

    def __contains__(self, parameter: str) -> bool:
        return bool(self.layout(parameter)[0])

    def __getitem__(self, parameter: str) -> Mapped:
        """As it is really stored: any quantised weight may be a float instead, and any float may have another width."""
        names, usual = self.layout(parameter)
        dtype = self.places[names[0]].dtype
        return Mapped(next((each for each in FLOATS if FLOATS[each] == dtype), usual), names, self.places)
