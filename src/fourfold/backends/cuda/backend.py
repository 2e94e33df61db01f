"""The backend itself: a model's weights, programs and cache pages on one GPU."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourfold.backends.base import Settings
from fourfold.backends.capture import capture
from fourfold.backends.cpu.reductions import CpuReductions
from fourfold.backends.cpu.target import host
from fourfold.backends.cuda.device import Device
from fourfold.backends.cuda.kernels.cache import copy_page, describe_pools
from fourfold.backends.cuda.program import Program
from fourfold.backends.cuda.step import Pass
from fourfold.backends.cuda.tables import tabulate
from fourfold.backends.cuda.weights import Matrix, bits_of, quantize
from fourfold.backends.plan import Plan, Weight
from fourfold.batch import PAGE_TOKENS, Batch
from fourfold.families import Adapter, Checkpoint
from fourfold.model import KVCache, Transformer

log = logging.getLogger("fourfold")

_CACHE_SHARE = 0.8  # of the memory that the weights leave free. The rest is for a step's activations
_FIRST_RESERVE_BYTES = 2**28  # growing the cache loses the graphs, so it starts with room to spare
_MOST_ADAPTERS = 16
# Of tokens * width ** 2. A step with more keeps the GPU busy for longer than Python takes to launch it.
_GRAPH_WORK = 2**34


class CudaBackend:
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        spec = checkpoint.spec
        self.device = Device(settings.device)
        self.dtype = torch.float32 if settings.precision == "float32" else torch.bfloat16
        self.step_tokens = 16384 if spec.decoder is None else 8192
        self._graph_tokens = min(self.step_tokens, _GRAPH_WORK // spec.width**2)
        self._precision = settings.precision
        self.cache = KVCache(spec, getattr(torch, settings.kv), self.device.location)
        self._pools: Tensor | None = None
        self._reserved = 0
        self._weights: dict[tuple[str, int], Any] = {}
        self._outline = Transformer.unallocated(spec)  # adapters are captured on its shapes
        self._adapted: dict[str, dict[str, Program]] = {}  # by fingerprint

        smaller = "Use a smaller precision, such as 'int8' or 'int4', or device='cpu'."
        with self.device.working(f"for {checkpoint.source} in {settings.precision}", smaller):
            model = Transformer.pretrained(checkpoint)
            self._programs = {name: self._bind(*capture(model, name)) for name in spec.programs}
            del model
        self.page_bytes = max(1, self.cache.pages.page_bytes)
        self.page_limit = int(self.device.free_bytes() * _CACHE_SHARE) // self.page_bytes
        log.info("The first steps on a new model compile its GPU kernels, which are then kept on disk.")

    @cached_property
    def reductions(self) -> CpuReductions:
        """Beam search ranks its candidates on the host, where these take a fraction of NumPy's time."""
        return CpuReductions(host())

    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> NDArray[np.float32]:
        shape, tables, read = tabulate(batch)
        with self.device.working("for this step", "Free some of it, or use shorter inputs or a smaller precision."):
            bound = self._adapt(program, adapter) if adapter else self._programs[program]
            uploaded = self.device.upload(tables)
            key = (bound, shape) if bound.replayable and shape.tokens <= self._graph_tokens else None
            output = bound.output
            result = self.device.run(
                lambda: bound.launch(Pass(shape, uploaded, self.cache, self.dtype), batch),
                key,
                *((shape.rows(output.rows), output.width) if output else (0, 0)),
            )
        return result[: len(batch.spans) if output and output.rows == "sequences" else read]

    def reserve(self, pages: int) -> None:
        if pages <= self._reserved or not self.cache.pages:
            return
        pages = max(pages, min(_FIRST_RESERVE_BYTES // self.page_bytes, self.page_limit))
        purpose = f"for {pages * PAGE_TOKENS} tokens of KV cache ({pages * self.page_bytes / 2**30:.1f} GiB)"
        with self.device.working(purpose, "Free some of it, or use shorter inputs or a smaller precision."):
            self.device.forget_graphs()
            self._pools = None
            self.cache.reserve(pages)
            self._reserved = pages

    def copy_page(self, source: int, target: int) -> None:
        with self.device.working("to copy a page of KV cache", "Free some of it."):
            if self._pools is None:
                self._pools = describe_pools([pool for pair in self.cache.pages.values() for pool in pair])
            copy_page(self._pools, source, target)

    def _adapt(self, program: str, adapter: Adapter) -> Program:
        """The program with an adapter's updates as steps of its own, over the same weights."""
        if adapter.fingerprint not in self._adapted and len(self._adapted) == _MOST_ADAPTERS:
            self.device.forget_graphs()
            del self._adapted[next(iter(self._adapted))]
        programs = self._adapted.setdefault(adapter.fingerprint, {})
        if program not in programs:
            self._outline.adapt(adapter.updates())
            programs[program] = self._bind(*capture(self._outline, program))
        return programs[program]

    def _bind(self, plan: Plan, tensors: Mapping[str, Tensor]) -> Program:
        def place(weight: Weight, op: str, argument: str) -> Any:
            """Tables and operands of products take the model's precision. Norms and score biases stay float32."""
            name, multiplied = weight.name, (op, argument) == ("linear", "weight")
            if ".adapter." in name:  # never quantised, and freed with its program
                return Matrix(self._moved(tensors[name], self.dtype), weight.shape[1])
            bits = bits_of(name, self._precision) if multiplied else 0
            if (name, bits) not in self._weights:
                narrow = multiplied or (op, argument) in (("linear", "bias"), ("lookup", "table"))
                self._weights[name, bits] = (
                    quantize(tensors[name], bits, self.device.location)
                    if bits
                    else self._moved(tensors[name], self.dtype if narrow else torch.float32)
                )
            placed = self._weights[name, bits]
            return Matrix(placed, weight.shape[1]) if multiplied and not bits else placed

        return Program(plan, self.cache.pages, self.dtype, place)

    def _moved(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().to(self.device.location).to(dtype).contiguous()
