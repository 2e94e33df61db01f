"""How a model step runs: in plain PyTorch, on generated CPU kernels, or on a GPU."""

from fourfold.backends.base import Backend, Settings
from fourfold.families import Checkpoint

__all__ = ["Backend", "Settings", "open_backend"]


def open_backend(name: str, checkpoint: Checkpoint, settings: Settings) -> Backend:
    # Imported here, so that a warm start on the CPU never imports PyTorch.
    if name == "native" and settings.device == "cpu":
        from fourfold.backends.cpu.backend import CpuBackend

        return CpuBackend(checkpoint, settings)
    from fourfold.backends.reference import ReferenceBackend

    return ReferenceBackend(checkpoint, settings)
