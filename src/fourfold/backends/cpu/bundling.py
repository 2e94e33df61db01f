"""Writes a bundle: captures the model's plans, calibrates, and packs each weight in the form its step needs."""

import json
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.nn import functional

from fourfold import storage
from fourfold.backends import plan
from fourfold.backends.calibration import Inputs, calibrate
from fourfold.backends.capture import capture
from fourfold.backends.cpu import packing
from fourfold.backends.cpu.bundle import Bundle, Form, array_name, forms, precision_of, stays_mapped
from fourfold.backends.cpu.kernels.dots import Int8, Int16, dot_for
from fourfold.backends.cpu.memory import SLACK
from fourfold.backends.cpu.target import Target
from fourfold.backends.joined import Joined, whole
from fourfold.backends.plan import Step
from fourfold.backends.threads import workers
from fourfold.batch import PAGE_TOKENS
from fourfold.families import Adapter, Checkpoint
from fourfold.model import Transformer
from fourfold.model.disentangled import table_rows
from fourfold.spec import Precision


@torch.no_grad()
def write_bundle(
    file: BinaryIO,
    checkpoint: Checkpoint,
    precision: Precision,
    target: Target,
    threads: int,
    adapter: tuple[Adapter, Bundle] | None,
) -> None:
    """The bytes do not depend on the number of threads."""
    storage.announce("Packing %s. Later runs reuse the result.", (adapter[0] if adapter else checkpoint).source)
    model, plans = Transformer.unallocated(checkpoint.spec), {}
    with workers(threads) as pool:
        model.load_state_dict(checkpoint.weights(model.shapes(), join=Joined), assign=True)
        if adapter:
            model.adapt(adapter[0].updates())
        inputs = calibrate(model, checkpoint, pool) if precision in ("int8", "int4") and not adapter else {}
        writer, shared = _Writer(file, target, inputs, pool), adapter[1].arrays if adapter else {}
        for program in checkpoint.spec.programs:
            steps, weights = capture(model, program)
            plans[program] = json.dumps(plan.to_json(steps))
            # In the order of use, so that prefetching runs on from one matrix into the next.
            for step, argument, form in ((each, *item) for each in steps for item in forms(each).items()):
                name = array_name(step, argument, form)
                if name in writer.arrays or name in shared or stays_mapped(checkpoint, step, argument):
                    continue
                if form == "strips":
                    writer.strips(step, weights, "float32" if adapter else precision_of(step, precision))
                else:
                    tensor = whole(weights[step.arguments[argument].name])
                    writer.tensor(name, _in_form(tensor, form, step, checkpoint.spec.context))
    index = json.dumps({"plans": plans, "arrays": writer.arrays}).encode()
    file.write(bytes(SLACK) + index + len(index).to_bytes(8, "little"))


def _in_form(tensor: Tensor, form: Form, step: Step, context: int) -> Tensor:
    if form == "table" and tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor
    if form == "disentangled":
        positions = step.arguments["positions"]
        farthest = max(positions.max_distance or 0, positions.reach)
        # The kernel gives any farther key the last row. An odd number of buckets is not used up by `max_distance`.
        while farthest < context and table_rows(torch.tensor(-farthest), positions) > 0:
            farthest *= 2
        by_distance = tensor[table_rows(-torch.arange(-farthest, farthest + 1), positions)]
        tensor = by_distance.unflatten(1, (2, -1)).permute(2, 1, 0).flatten(0, 1)
    if form in ("bias", "disentangled"):
        return functional.pad(tensor.float(), (PAGE_TOKENS, PAGE_TOKENS), "replicate")
    return tensor.float()


class _Writer:
    def __init__(self, file: BinaryIO, target: Target, inputs: dict[str, Inputs], pool: Executor) -> None:
        self.file, self.target, self.inputs, self.pool = file, target, inputs, pool
        self.arrays: dict[str, tuple[int, int, str, int]] = {}

    def strips(self, step: Step, weights: dict[str, Tensor], precision: Precision) -> None:
        given, stored = step.arguments, self.target.format_for(precision)
        dot = dot_for(stored, self.target)
        weight, bias = (given[name] and whole(weights[given[name].name]) for name in ("weight", "bias"))
        inputs = self.inputs[given["weight"].name] if isinstance(dot, Int8) else None
        if inputs:
            self.tensor(array_name(step, "weight", "balance"), packing.balance(inputs))
        if isinstance(dot, Int16):
            weight, factors = packing.even_out(weight)
            if factors is not None:
                self.tensor(array_name(step, "weight", "balance"), factors)
        strips = packing.strips(dot, weight, bias, given["scale"], given.get("gated", False), inputs, self.pool.map)
        self._write(array_name(step, "weight", "strips"), stored, len(weight), strips)

    def tensor(self, name: str, tensor: Tensor) -> None:
        dtype = str(tensor.dtype).removeprefix("torch.")
        self._write(name, dtype, tensor.shape[-1], [tensor.contiguous().view(torch.uint8).numpy()])

    def _write(self, name: str, dtype: str, width: int, parts: Iterable[Any]) -> None:
        self.file.write(bytes(-self.file.tell() % 64))
        start = self.file.tell()
        for part in parts:
            self.file.write(part)
        self.arrays[name] = start, self.file.tell(), dtype, width
