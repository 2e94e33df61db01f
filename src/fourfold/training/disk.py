"""The folder that training or a conversion saves into. Whenever the process dies, it holds a whole model or none.

Files are written in full beside their places, then renamed in an order that leaves every step usable.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fourfold.errors import InputError, TrainingError
from fourfold.families import files
from fourfold.families.weights import listed
from fourfold.pages import tables

Content = bytes | dict[str, Tensor]
Files = dict[str, Content]  # by their paths in a folder

RECORD, STATE, PLOT, CONVERSION = "training.json", "training_state.safetensors", "loss.svg", "conversion.json"
# Has transformers run a tokenizer.json as it stands, whatever the model's type.
FAST_TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
AFRESH = "Choose another folder, or pass --overwrite to replace it."

_STAGE = ".fourfold-partial"
# All that is ever written or that would change what the result means, in the order of removal.
_OURS = (
    *(STATE, *files.WEIGHTS, *files.ADAPTER_WEIGHTS, *files.SETTINGS, *files.TOKENIZER, files.TOOL_TEMPLATE),
    *("adapter/adapter_model.safetensors", "adapter/adapter_config.json", PLOT, RECORD, CONVERSION),
)


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._replacing = True  # the model that is there stays until there is a new one to put in its place

    def claim(self, stack: ExitStack) -> None:
        """Hold the folder until `stack` closes, and find out now whether it can be written."""
        with writing(self.path):
            for folder in reversed((self.path, *self.path.parents)):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    stack.callback(_remove_if_empty, folder)
            handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, handle)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is writing to {self.path}. Wait for it, or choose another.") from None
            with self._staging():  # which clears what a killed run left
                pass
        for name in _OURS:
            if (self.path / name).is_dir():
                raise InputError(f"{self.path / name} is a folder, where a model has a file. Move it away.")

    def require_no_model(self) -> None:
        if there := files.present(self.path, _OURS):
            raise InputError(f"{self.path} already holds {listed(path.name for path in there)}. {AFRESH}")

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Keep that many bytes of the disk from anything else, in a file with no name, which a kill cannot leave."""
        with ExitStack() as stack:
            with writing(self.path):
                if (free := shutil.disk_usage(self.path).free) < size:
                    raise OSError(errno.ENOSPC, f"the model needs {tables.size(size)}, and {tables.size(free)} is free")
                file = stack.enter_context(tempfile.TemporaryFile(dir=self.path))
                if hasattr(os, "posix_fallocate"):  # macOS has none
                    os.posix_fallocate(file.fileno(), 0, size)
            yield

    def put(self, moves: Sequence[tuple[str, Content]], notes: Mapping[str, dict[str, str]] | None = None) -> None:
        """Write each content, then give each its name in turn. `notes` are for files of tensors, by name."""
        with writing(self.path), self._staging() as stage:
            for index, (name, item) in enumerate(moves):
                write(stage / str(index), item, (notes or {}).get(name))
            for index, path in enumerate(files.present(self.path, _OURS) if self._replacing else ()):
                path.rename(stage / f"old{index}")  # deleting a large file is slow, and for now there is no model
            self._replacing = False
            for index, (name, _) in enumerate(moves):
                (self.path / name).parent.mkdir(exist_ok=True)
                os.replace(stage / str(index), self.path / name)
            sync(self.path)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        shutil.rmtree(stage := self.path / _STAGE, ignore_errors=True)
        stage.mkdir(parents=True)
        try:
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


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
