"""How a model step runs: in plain PyTorch, on generated CPU kernels, or on a GPU."""

from importlib.util import find_spec

from fourfold.backends.base import Backend, KVFormat, Settings
from fourfold.backends.cpu.layout import fastest_16_bits, page_bytes
from fourfold.errors import Error
from fourfold.families import Checkpoint
from fourfold.spec import Precision

__all__ = ["Backend", "Settings", "default_kv", "open_backend", "page_bytes"]


def default_kv(precision: Precision, device: str) -> KVFormat:
    """The cache format that a precision implies: float32 for itself, else the 16 bits that multiply fastest."""
    if precision in ("float32", "bfloat16"):
        return precision
    return fastest_16_bits() if device == "cpu" else "bfloat16"


def open_backend(name: str, checkpoint: Checkpoint, settings: Settings) -> Backend:
    # Imported here, so that a warm start on the CPU never imports PyTorch.
    if name == "native" and settings.device == "cpu" and not settings.shard:
        from fourfold.backends.cpu.backend import CpuBackend

        return CpuBackend(checkpoint, settings)
    if name == "triton":  # not yet what "native" means on a GPU: its tests have still to pass on one
        if find_spec("triton") is None:
            raise Error("Triton is not installed. Install it, or use the native backend.")
        from fourfold.backends.cuda.backend import CudaBackend

        return CudaBackend(checkpoint, settings)
    from fourfold.backends.reference import ReferenceBackend

    return ReferenceBackend(checkpoint, settings)
