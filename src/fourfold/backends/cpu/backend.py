"""The native CPU backend as the engine sees it."""

from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from fourfold.backends import machine
from fourfold.backends.base import Settings
from fourfold.backends.cpu import target
from fourfold.backends.cpu.bundle import open_bundle
from fourfold.backends.cpu.lowering import Lowering
from fourfold.backends.cpu.pool import Pool
from fourfold.backends.cpu.program import Program
from fourfold.backends.cpu.reductions import CpuReductions
from fourfold.backends.cpu.team import team
from fourfold.batch import Batch
from fourfold.families import Adapter, Checkpoint

_KEPT_PROGRAMS = 32  # each has buffers of its own, and requests may name any number of adapters


class CpuBackend:
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint, self.settings, self.target = checkpoint, settings, target.host()
        self.bundle = open_bundle(checkpoint, settings.precision, self.target, settings.threads)
        caches = checkpoint.spec.caches
        self.pages, self.windows = (
            Pool(settings.kv, caches("own"), caches("source")),
            Pool(settings.kv, caches("window"), window=True),
        )
        self.reductions = CpuReductions(self.target)
        self.step_tokens = max(512, 64 * settings.threads)
        self.cache_bytes = machine.cache_bytes()
        self._programs: OrderedDict[tuple[str, str | None], Program] = OrderedDict()

    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> NDArray[np.float32]:
        return self.program(program, adapter).run(batch)

    def program(self, name: str, adapter: Adapter | None = None) -> Program:
        key = name, adapter.fingerprint if adapter else None
        if key not in self._programs:
            bundle, threads = self.bundle, self.settings.threads
            if adapter:
                bundle = open_bundle(self.checkpoint, self.settings.precision, self.target, threads, (adapter, bundle))
            lowering = Lowering(bundle.plan(name), bundle, self.pages, self.windows, self.target)
            self._programs[key] = Program(lowering, team(self.target, threads))
            if len(self._programs) > _KEPT_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]
