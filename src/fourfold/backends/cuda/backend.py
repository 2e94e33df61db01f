"""The backend itself: a model's weights, programs and cache pages on one GPU."""

import logging
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from fourfold import storage
from fourfold.backends.base import Settings
from fourfold.backends.capture import capture
from fourfold.backends.cpu.reductions import CpuReductions
from fourfold.backends.cpu.target import host, supported
from fourfold.backends.cuda.device import Device
from fourfold.backends.cuda.kernels import KERNELS
from fourfold.backends.cuda.pages import DevicePages
from fourfold.backends.cuda.placement import Placement, packed_bytes
from fourfold.backends.cuda.program import Program
from fourfold.backends.cuda.step import Pass
from fourfold.backends.cuda.tables import tabulate
from fourfold.backends.gpu_memory import RESIDENT_SHARE, USE_LESS
from fourfold.batch import Batch
from fourfold.families import Adapter, Checkpoint
from fourfold.model import KVCache, Transformer

log = logging.getLogger("fourfold")

_CACHE_SHARE = 0.8  # of the memory that the weights leave free. The rest is for a step's activations
_MOST_ADAPTERS = 16
# Of tokens * width ** 2. A step with more keeps the GPU busy for longer than Python takes to launch it.
_GRAPH_WORK = 2**34


class CudaBackend:
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        spec = checkpoint.spec
        self.device = Device(settings.device)
        self.dtype = torch.float32 if settings.precision == "float32" else torch.bfloat16
        self.step_tokens = 16384 if spec.decoder is None else 2048 if checkpoint.in_place else 8192
        self._graph_tokens = min(self.step_tokens, _GRAPH_WORK // spec.width**2)
        self._levels = sorted(set(spec.reach.levels))
        floats = torch.bfloat16 if settings.kv == "bfloat16" else torch.float32
        self.cache = KVCache(spec, floats, self.device.location, settings.kv != "float32", settings.kv)
        self.pages, self.windows = (DevicePages(each, self.device) for each in (self.cache.pages, self.cache.windows))
        self._placement = Placement(self.device.location, settings.precision, self.dtype)
        self._outline = Transformer.unallocated(spec)  # adapters are captured on its shapes
        self._adapted: dict[str, dict[str, Program]] = {}  # by fingerprint

        smaller = "" if checkpoint.in_place else "a smaller precision, such as 'int8' or 'int4', or "
        with self.device.working(f"for {checkpoint.source} in {settings.precision}", f"Use {smaller}device='cpu'."):
            model, self._kernels = Transformer.pretrained(checkpoint), dict(KERNELS)
            if packed_bytes(model) > RESIDENT_SHARE * self.device.free_bytes():
                log.warning("The experts do not fit on the GPU, so each step reads those that it needs from disk.")
                del self._kernels["experts"]
            self._programs = {name: self._bind(model, name) for name in spec.programs}
            del model
        self.cache_bytes = int(self.device.free_bytes() * _CACHE_SHARE)
        storage.announce("The first steps on a new model compile its GPU kernels, which are then kept on disk.")

    @cached_property
    def reductions(self) -> CpuReductions | None:
        """Tokens are chosen on the host, where these take a fraction of NumPy's time."""
        return CpuReductions(host()) if supported() else None

    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> NDArray[np.float32]:
        shape, tables = tabulate(batch, self._levels)
        with self.device.working("for this step", USE_LESS):
            bound = self._adapt(program, adapter) if adapter else self._programs[program]
            uploaded = self.device.upload(tables)
            key = (bound, shape) if bound.replayable and shape.rows("tokens") <= self._graph_tokens else None
            output = bound.output
            result = self.device.run(
                lambda: bound.launch(Pass(shape, uploaded, self.cache, self.dtype), batch),
                key,
                *((shape.rows(output.rows), output.width) if output else (0, 0)),
            )
        return result[: sum(batch.lengths(output.rows))] if output else result

    def _adapt(self, program: str, adapter: Adapter) -> Program:
        """The program with an adapter's updates as steps of its own, over the same weights."""
        if adapter.fingerprint not in self._adapted and len(self._adapted) == _MOST_ADAPTERS:
            self.device.forget_graphs()
            del self._adapted[next(iter(self._adapted))]
        programs = self._adapted.setdefault(adapter.fingerprint, {})
        if program not in programs:
            self._outline.adapt(adapter.updates())
            programs[program] = self._bind(self._outline, program)
        return programs[program]

    def _bind(self, model: Transformer, program: str) -> Program:
        plan, tensors = capture(model, program)
        return Program(plan, self.cache.is_paged, self.dtype, self._kernels, self._placement.of(tensors, self._kernels))
