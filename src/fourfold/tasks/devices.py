"""Which device a model runs on."""

import os
import re

from fourfold.errors import InputError, shown

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is Windows' subsystem for Linux


def choose_device(asked: object) -> str:
    if asked is None:
        # Asking PyTorch costs a second, which a machine with no NVIDIA driver need not pay.
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return "cuda" if not hidden and any(map(os.path.exists, _DRIVER_FILES)) and _gpus() else "cpu"
    name = str(asked) if isinstance(asked, str) or hasattr(asked, "type") else ""  # a torch.device too
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]{0,8}))?", name):
        raise InputError(f"device must be cpu, cuda or cuda:N, not {shown(asked)}.")
    if name != "cpu" and int(name.partition(":")[2] or 0) >= (found := _gpus()):
        raise InputError(
            f"There is no device {name!r}: PyTorch sees {found} GPUs. Use device='cpu', or check the NVIDIA driver "
            "and that PyTorch was built with CUDA."
        )
    return name


def _gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
