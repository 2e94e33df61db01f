"""A run's folder. Whenever the process dies, it holds a whole checkpoint or none, and never less than it did.

Files are written in full beside their places, then renamed in an order that leaves every step usable.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fourfold.errors import CheckpointError, InputError
from fourfold.families import files
from fourfold.families.weights import listed
from fourfold.training.disk import Content, Files, sync, write, writing
from fourfold.training.history import History, Validation
from fourfold.training.plot import loss_plot

FORMAT_VERSION = 1
RECORD, STATE, PLOT = "training.json", "training_state.safetensors", "loss.svg"
CONVERSION = "conversion.json"

_STAGE = ".partial"
_ADAPTER = ("adapter_model.safetensors", "adapter_config.json")
# All that a run writes or that would change what its result means, in the order of removal.
_OURS = (
    *(STATE, *files.WEIGHTS, *files.ADAPTER_WEIGHTS, *files.SETTINGS, *files.TOKENIZER),
    *(*(f"adapter/{name}" for name in _ADAPTER), PLOT, RECORD, CONVERSION),
)
_AFRESH = "Choose another folder, or pass --overwrite to replace it."


class Found(IntEnum):
    NOTHING = 0
    UNFINISHED = 1
    FINISHED = 2


class RunFolder:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        """`identity` is everything that decides the run's result."""
        self.path, self.identity = path, json.loads(json.dumps(identity))
        self._replacing = False

    def claim(self, stack: ExitStack, overwrite: bool) -> Found:
        """Hold the folder until `stack` closes. What `overwrite` replaces stays until there is something new."""
        with writing(self.path):
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                stack.callback(self._remove_if_empty)
            handle = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, handle)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is training into {self.path}. Wait for it, or choose another.") from None
            with self._staging():  # clears what a killed run left, and shows now that the folder can be written
                pass
        try:
            found = self._inspect()
        except (CheckpointError, InputError):
            if not overwrite:
                raise
            found = Found.NOTHING
        if overwrite and found == Found.FINISHED:
            found = Found.NOTHING
        self._replacing = found == Found.NOTHING
        if found == Found.FINISHED:
            (self.path / STATE).unlink(missing_ok=True)
        return found

    def _inspect(self) -> Found:
        if not (self.path / RECORD).is_file():
            if there := files.present(self.path, _OURS):
                raise InputError(f"{self.path} already holds {listed(path.name for path in there)}. {_AFRESH}")
            return Found.NOTHING
        run, finished, _ = read_record(self.path)
        if changed := sorted(name for name in run.keys() | self.identity if run.get(name) != self.identity.get(name)):
            raise InputError(f"{self.path} holds a run that differs from this one in its {listed(changed)}. {_AFRESH}")
        if finished and files.present(self.path, ("model.safetensors", _ADAPTER[0])):
            return Found.FINISHED
        if not (self.path / STATE).is_file():
            return Found.NOTHING
        read_state(self.path)
        return Found.UNFINISHED

    def save(self, model: Files, history: History, state: dict[str, Tensor] | None) -> None:
        """A checkpoint to resume from, or with no `state`, the result."""
        content: Files = {RECORD: self._record(history, finished=False)}
        if state is not None:
            content[STATE] = state | {"losses": torch.tensor(history.losses, dtype=torch.float64)}
        content |= {PLOT: loss_plot(history).encode(), **model}
        moves = [(item, name) for name, item in content.items()]
        if state is None:
            moves.append((self._record(history, finished=True), RECORD))
        self.put(moves, {} if state is None else {STATE: _state_notes(content[STATE], history)})
        if state is None:
            with writing(self.path):
                (self.path / STATE).unlink(missing_ok=True)

    def put(self, moves: Sequence[tuple[Content, str]], notes: Mapping[str, dict[str, str]] | None = None) -> None:
        """Write each content, then give each its name in turn. `notes` are for files of tensors, by name."""
        with writing(self.path), self._staging() as stage:
            for index, (item, name) in enumerate(moves):
                write(stage / str(index), item, (notes or {}).get(name))
            for path in files.present(self.path, _OURS) if self._replacing else ():
                path.unlink()
            self._replacing = False
            for index, (_, name) in enumerate(moves):
                (self.path / name).parent.mkdir(exist_ok=True)
                os.replace(stage / str(index), self.path / name)
            sync(self.path)

    def _record(self, history: History, finished: bool) -> bytes:
        record = {"format_version": FORMAT_VERSION, "finished": finished, "run": self.identity, **asdict(history)}
        return json.dumps(record, indent=1).encode()

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        shutil.rmtree(stage := self.path / _STAGE, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _state_notes(tensors: Any, history: History) -> dict[str, str]:
    notes = json.dumps(asdict(history) | {"losses": []})
    return {"format_version": str(FORMAT_VERSION), "history": notes, "digest": _digest(tensors, notes)}


def _digest(tensors: Mapping[str, Tensor], notes: str) -> str:
    running = xxhash.xxh3_128(notes.encode())
    for name in sorted(tensors):
        running.update(name.encode())
        running.update(tensors[name].numpy().data)
    return running.hexdigest()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged ({error}), so the run cannot go on from it. {_AFRESH}") from error


def _check_version(path: Path, version: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise CheckpointError(
            f"{path} has format_version {version}, but only {FORMAT_VERSION} can be read. Upgrade fourfold."
        )


def _history(found: dict[str, Any]) -> History:
    validations = [Validation(**each) for each in found["validations"]]
    return History(list(found["losses"]), validations, found["tokens"], found["seconds"])


def read_record(folder: Path) -> tuple[dict[str, Any], bool, History]:
    """The run's identity, whether it has finished, and its history."""
    with _reading(path := folder / RECORD):
        record = json.loads(path.read_bytes())
        _check_version(path, record["format_version"])
        return dict(record["run"]), record["finished"], _history(record)


def read_state(folder: Path) -> tuple[dict[str, Tensor], History]:
    """The weights that learn with Adam's moments, and the history up to their step."""
    with _reading(path := folder / STATE), safe_open(path, "pt") as file:
        notes = file.metadata()
        _check_version(path, notes["format_version"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(tensors, notes["history"]) != notes["digest"]:
            raise ValueError("its content has changed")
        return tensors, _history(json.loads(notes["history"]) | {"losses": tensors.pop("losses").tolist()})
