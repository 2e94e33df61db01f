"""The model run as it is written, in plain PyTorch: slow, and what the other backends are tested against."""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from fourfold.backends.base import Settings
from fourfold.backends.gpu_memory import RESIDENT_SHARE, USE_LESS, GuardedPages, explaining, free_bytes
from fourfold.backends.machine import cache_bytes
from fourfold.backends.threads import torch_threads
from fourfold.batch import Batch
from fourfold.families import Adapter, Checkpoint
from fourfold.families.packed import Packed
from fourfold.model import KVCache, Transformer, ops
from fourfold.spec import to_json

if TYPE_CHECKING:
    from fourfold.backends.shards import Shards

_CACHE_SHARE = 0.5  # of what the weights leave free on a GPU. Plain attention over a long context needs much room


class ReferenceBackend:
    step_tokens = 512

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.threads, self.device = settings.threads, settings.device
        self.shards: Shards | None = None
        with torch_threads(self.threads):
            promised = self._load(checkpoint, settings)
            if self.shards and self.shards.rank:
                self.shards.hold()
                raise SystemExit(0)
        self.adapter: Adapter | None = None
        dtype, guard = getattr(torch, settings.kv, torch.float32), partial(explaining, self.device)
        self.cache = KVCache(checkpoint.spec, dtype, self.device, settings.kv != "float32", settings.kv)
        self.pages, self.windows = (GuardedPages(each, guard) for each in (self.cache.pages, self.cache.windows))
        on_cpu = self.device == "cpu"
        self.cache_bytes = cache_bytes() if on_cpu else int((free_bytes(self.device) - promised) * _CACHE_SHARE)

    def _load(self, checkpoint: Checkpoint, settings: Settings) -> int:
        """Gives the bytes of weights that are yet to move to the device."""
        self.model = Transformer.pretrained(checkpoint)
        if settings.shard:
            from fourfold.backends import shards

            self.shards = shards.Shards(self.model, self.device, (to_json(checkpoint.spec), settings.precision))
            self.device = str(self.shards.device)
        purpose = f"for {checkpoint.source} in {settings.precision}"
        with explaining(self.device, purpose, "Free some of it, or use device='cpu'."):
            if checkpoint.in_place:
                return self._place(rounds_inputs=settings.precision != "float32")
            self.model.to(self.device, getattr(torch, settings.precision))
            return 0

    def _place(self, rounds_inputs: bool) -> int:
        """Every weight keeps its stored format. Packed ones move to a GPU as they are used, if all would fit."""
        rank, processes = (self.shards.rank, self.shards.size) if self.shards else (0, 1)
        moving, needed = [], 0
        for name, weight in self.model.named_parameters():
            is_table = name.endswith(".engram.table")  # of which a token reads a few rows, so they stay where they are
            if isinstance(weight, Packed):
                weight.rounds_inputs = rounds_inputs
                if not is_table:
                    moving.append(weight)
                    needed += weight.mapped.size // processes if weight.ndim > 2 else weight.mapped.size * (rank == 0)
            elif rank == 0 and not is_table:
                weight.data = weight.data.to(self.device)
        if self.device == "cpu" or needed > RESIDENT_SHARE * free_bytes(self.device):
            return 0
        for weight in moving:
            weight.home = self.device
        return needed

    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> NDArray[np.float32]:
        with explaining(self.device, "for this step", USE_LESS):
            return self._run(program, batch, adapter)

    @torch.no_grad()
    def _run(self, program: str, batch: Batch, adapter: Adapter | None) -> NDArray[np.float32]:
        if adapter is not self.adapter:
            updates = adapter.updates().items() if adapter else ()
            # Moved first, so that running out of memory leaves the model with the adapter that it had.
            self.model.adapt({name: (down.to(self.device), up.to(self.device)) for name, (down, up) in updates})
            self.adapter = adapter
        try:
            with torch_threads(self.threads), ops.intercepted(self.shards.run) if self.shards else nullcontext():
                output = self.model(program, batch, self.cache)
        finally:
            self.cache.unpaged.clear()
        return np.empty((0, 0), np.float32) if output is None else output.float().cpu().numpy()
