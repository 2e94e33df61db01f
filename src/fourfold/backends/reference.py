"""The model run as it is written, in plain PyTorch: slow, and what the other backends are tested against."""

import numpy as np
import torch
from numpy.typing import NDArray

from fourfold.backends.base import Settings
from fourfold.backends.machine import cache_bytes
from fourfold.backends.threads import torch_threads
from fourfold.batch import Batch
from fourfold.families import Adapter, Checkpoint
from fourfold.model import KVCache, Transformer


class ReferenceBackend:
    step_tokens = 512

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.threads = settings.threads
        self.model = Transformer.pretrained(checkpoint).to(settings.device, getattr(torch, settings.precision))
        self.device = settings.device
        self.adapter: Adapter | None = None
        self.cache = KVCache(checkpoint.spec, getattr(torch, settings.kv), settings.device)
        self.pages, self.windows = self.cache.pages, self.cache.windows
        self.cache_bytes = cache_bytes()

    @torch.no_grad()
    def run(self, program: str, batch: Batch, adapter: Adapter | None = None) -> NDArray[np.float32]:
        if adapter is not self.adapter:
            self.model.adapt(adapter.updates() if adapter else {})
            self.model.to(self.device)
            self.adapter = adapter
        try:
            with torch_threads(self.threads):
                output = self.model(program, batch, self.cache)
        finally:
            self.cache.unpaged.clear()
        return np.empty((0, 0), np.float32) if output is None else output.float().cpu().numpy()
