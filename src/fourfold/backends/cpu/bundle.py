"""A model made ready for the kernels: its plans and packed weights in one file, which is memory-mapped.

The file is arrays, each aligned to a cache line, then an index as JSON, then the index's length. Reading it needs
no PyTorch. It is only a cache: its name covers the code that wrote it, so its layout may change freely.

Weights that the kernels read as they are stored are left in the checkpoint's own files, if it offers them mapped.
"""

import json
import mmap
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from fourfold import storage
from fourfold.backends import machine, plan
from fourfold.backends.cpu.memory import advise, prefer_huge_pages
from fourfold.backends.cpu.target import Target
from fourfold.backends.plan import Plan, Step, Weight
from fourfold.families import Adapter, Checkpoint
from fourfold.spec import Precision

Form = Literal["strips", "balance", "table", "floats", "bias", "disentangled"]

# All that `bundling.py` imports, however indirectly, which a test checks. The fingerprint covers `families`.
PACKING_CODE = (
    *("spec", "batch.py", "model", "backends/calibration.txt", "backends/cpu/language"),
    *(f"backends/{name}.py" for name in ("base", "calibration", "capture", "joined", "machine", "plan", "sample")),
    *(f"backends/cpu/{name}.py" for name in ("bundle", "bundling", "memory", "packing", "rounding", "target")),
    *(f"backends/cpu/kernels/{name}.py" for name in ("arithmetic", "dots", "functions", "inputs", "matmul")),
    *("backends/threads.py", "backends/cpu/kernels/rowwise.py", "backends/cpu/kernels/step.py"),
)


@dataclass(frozen=True)
class Array:
    bytes: NDArray[np.uint8]
    dtype: str  # for strips, their precision
    width: int  # the length of its last axis

    @property
    def address(self) -> int:
        return self.bytes.ctypes.data


@dataclass(frozen=True)
class Stored:
    """A weight that is rows of `width` numbers, as the checkpoint has them."""

    format: str
    width: int
    matrices: list[tuple[int, int]]  # the address of the values and of any scales: of each expert, or of just one


def forms(step: Step) -> dict[str, Form]:
    """The form in which each of a step's weights is stored, by the argument's name."""
    special: dict[str, dict[str, Form]] = {
        "linear": {"weight": "strips"},
        "project": {"weight": "table"},
        "experts": {"gate": "table", "up": "table", "down": "table"},
        "propose": {"markov_embedding": "table", "markov_head": "table", "confidence": "table"},
        "attend": {"distance_bias": "bias"},
        "attend_disentangled": {"by_distance": "disentangled"},
    }
    names = [name for name, argument in step.arguments.items() if isinstance(argument, Weight)]
    folded = ("bias",) if step.op == "linear" else ()
    own = special.get(step.op, {})
    return {name: own.get(name, "table" if name == "table" else "floats") for name in names if name not in folded}


def precision_of(step: Step, precision: Precision) -> Precision:
    """Heads feed the result directly, with nothing after them to absorb an error, so they are rounded less."""
    name, (outputs, _) = step.arguments["weight"].name, step.arguments["weight"].shape
    if name.startswith("heads.") and not name.startswith("heads.tokens") and outputs <= 64:
        return "float32"
    return "int8" if precision == "int4" and ".layers." not in name else precision


def stays_mapped(checkpoint: Checkpoint, step: Step, argument: str) -> bool:
    weight, mapped = step.arguments[argument], checkpoint.mapped
    overruns = step.op == "lookup" and weight.shape[-1] % 16  # it reads whole vectors, and a file has no slack
    return forms(step)[argument] == "table" and mapped is not None and weight.name in mapped and not overruns


def array_name(step: Step, argument: str, form: Form) -> str:
    name = f"{form} {step.arguments[argument].name}"
    if form != "strips":
        return name
    bias = step.arguments["bias"]
    return f"{name} {bias and bias.name} {step.arguments['scale']} {step.arguments.get('gated', False)}"


class Bundle:
    def __init__(self, path: Path, checkpoint: Checkpoint, precision: Precision, base: "Bundle | None" = None) -> None:
        self.checkpoint, self.spec, self.precision = checkpoint, checkpoint.spec, precision
        self._in_place: dict[str, Stored] = {}
        with path.open("rb") as file:
            region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        prefer_huge_pages(region)
        index = json.loads(region[-8 - int.from_bytes(region[-8:], "little") : -8])
        places = checkpoint.mapped.places.values() if checkpoint.mapped else ()
        for shard in {id(place.file): place.file for place in places}.values():
            advise(shard, "MADV_HUGEPAGE")  # which also reads a matrix from disk in large pieces
        self._plans: dict[str, str] = index["plans"]
        data = np.frombuffer(region, np.uint8)
        self.arrays: dict[str, Array] = (base.arrays if base else {}) | {
            name: Array(data[start:stop], *about) for name, (start, stop, *about) in index["arrays"].items()
        }

    def plan(self, program: str) -> Plan:
        return plan.from_json(json.loads(self._plans[program]))

    def array(self, step: Step, argument: str, form: Form | None = None) -> Array:
        return self.arrays[array_name(step, argument, form or forms(step)[argument])]

    def stored(self, step: Step, argument: str) -> Stored:
        """A weight in the form "table", wherever it lies."""
        name, shape = step.arguments[argument].name, step.arguments[argument].shape
        if not stays_mapped(self.checkpoint, step, argument):
            array, count = self.array(step, argument), shape[0] if len(shape) > 2 else 1
            starts = range(array.address, array.address + len(array.bytes), len(array.bytes) // count)
            return Stored(array.dtype, array.width, [(start, 0) for start in starts])
        if name not in self._in_place:
            assert self.checkpoint.mapped
            mapped = self.checkpoint.mapped[name]
            # A token reads a few rows of a table, which must not each bring megabytes of their neighbours from disk.
            for part in (*mapped.values, *mapped.scales) if argument == "table" else ():
                advise(part, "MADV_RANDOM", "MADV_NOHUGEPAGE")
            values, scales = ([part.ctypes.data for part in parts] for parts in (mapped.values, mapped.scales))
            self._in_place[name] = Stored(mapped.format, shape[-1], list(zip_longest(values, scales, fillvalue=0)))
        return self._in_place[name]


def open_bundle(
    checkpoint: Checkpoint,
    precision: Precision,
    target: Target,
    threads: int,
    adapter: tuple[Adapter, Bundle] | None = None,
) -> Bundle:
    """With an adapter and the model's own bundle, the file holds only the adapter's plans and weights."""

    def write(file: BinaryIO) -> None:
        from fourfold.backends.cpu.bundling import write_bundle

        write_bundle(file, checkpoint, precision, target, min(threads, machine.cores()), adapter)

    code = storage.code_digest(*PACKING_CODE)
    key = storage.digest(checkpoint.fingerprint, adapter and adapter[0].fingerprint, precision, target, code)
    return Bundle(storage.cached("weights", key, write), checkpoint, precision, adapter[1] if adapter else None)
