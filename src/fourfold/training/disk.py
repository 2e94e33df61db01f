"""Writing a model's files, so that they are on the disk before anything counts on them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fourfold.errors import TrainingError

Content = bytes | dict[str, Tensor]
Files = dict[str, Content]  # by their paths in a folder


def as_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write(path: Path, content: Content, notes: dict[str, str] | None = None) -> None:
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        save_file(content, path, notes or {"format": "pt"})
        path.chmod(path.parent.stat().st_mode & 0o666)  # as the umask has it; safetensors makes its files private
    sync(path)


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingError(
            f"Cannot write to {folder}: {getattr(error, 'strerror', None) or error}. "
            "Free some space or choose a folder that can be written, and run again."
        ) from error
