"""The model run as it is written, in plain PyTorch: slow, and what the other backends are tested against."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from fourfold.backends.base import Settings
from fourfold.backends.machine import cache_bytes
from fourfold.backends.threads import torch_threads
from fourfold.batch import Batch
from fourfold.families import Adapter, Checkpoint
from fourfold.families.packed import Packed
from fourfold.model import KVCache, Transformer, ops
from fourfold.spec import to_json

if TYPE_CHECKING:
    from fourfold.backends.shards import Shards

_RESIDENT_SHARE = 0.8  # of a GPU's free memory, which packed weights may take


class ReferenceBackend:
    step_tokens = 512

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.threads, self.device = settings.threads, settings.device
        self.model = Transformer.pretrained(checkpoint)
        self.shards: Shards | None = None
        if settings.shard:
            from fourfold.backends import shards

            self.shards = shards.Shards(self.model, self.device, (to_json(checkpoint.spec), settings.precision))
            self.device = str(self.shards.device)
        if checkpoint.in_place:
            self._place(rounds_inputs=settings.precision != "float32")
        else:
            self.model.to(self.device, getattr(torch, settings.precision))
        if self.shards and self.shards.rank:
            with torch_threads(self.threads):
                self.shards.hold()
            raise SystemExit(0)
        self.adapter: Adapter | None = None
        dtype = getattr(torch, settings.kv, torch.float32)
        self.cache = KVCache(checkpoint.spec, dtype, self.device, settings.kv != "float32", settings.kv)
        self.pages, self.windows = self.cache.pages, self.cache.windows
        self.cache_bytes = cache_bytes()

    def _place(self, rounds_inputs: bool) -> None:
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
        if self.device != "cpu" and needed < _RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]:
            for weight in moving:
                weight.home = self.device

    @torch.no_grad()
    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> NDArray[np.float32]:
        if adapter is not self.adapter:
            self.model.adapt(adapter.updates() if adapter else {})
            self.model.to(self.device)
            self.adapter = adapter
        try:
            with torch_threads(self.threads), ops.intercepted(self.shards.run) if self.shards else nullcontext():
                output = self.model(program, batch, self.cache)
        finally:
            self.cache.unpaged.clear()
        return np.empty((0, 0), np.float32) if output is None else output.float().cpu().numpy()
