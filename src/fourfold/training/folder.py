"""What a training run keeps in its folder besides the model: its record, and the state that it resumes from."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
from fourfold.training.disk import AFRESH, PLOT, RECORD, STATE, Files, ModelFolder, writing
from fourfold.training.history import History, Validation
from fourfold.training.plot import loss_plot

FORMAT_VERSION = 1


class Found(IntEnum):
    NOTHING = 0
    UNFINISHED = 1
    FINISHED = 2


class RunFolder(ModelFolder):
    identity: dict[str, Any]  # everything that decides the run's result

    def open(self, stack: ExitStack, overwrite: bool) -> None:
        """Claim it, and refuse now what no run could resume from."""
        self.claim(stack)
        if not overwrite and not (self.path / RECORD).is_file():
            self.require_no_model()

    def find(self, identity: dict[str, Any], overwrite: bool) -> Found:
        """How much of this run it holds. With `overwrite`, only a checkpoint that can be resumed counts."""
        self.identity = json.loads(json.dumps(identity))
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
            return Found.NOTHING
        run, finished, _ = read_record(self.path)
        if changed := sorted(name for name in run.keys() | self.identity if run.get(name) != self.identity.get(name)):
            raise InputError(f"{self.path} holds a run that differs from this one in its {listed(changed)}. {AFRESH}")
        if finished and files.present(self.path, (*files.WEIGHTS, *files.ADAPTER_WEIGHTS)):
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
        moves = list(content.items())
        if state is None:
            moves.append((RECORD, self._record(history, finished=True)))
        self.put(moves, {} if state is None else {STATE: _state_notes(content[STATE], history)})
        if state is None:
            with writing(self.path):
                (self.path / STATE).unlink(missing_ok=True)

    def _record(self, history: History, finished: bool) -> bytes:
        record = {"format_version": FORMAT_VERSION, "finished": finished, "run": self.identity, **asdict(history)}
        return json.dumps(record, indent=1).encode()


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
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged ({error}), so the run cannot go on from it. {AFRESH}") from error


def _check_version(path: Path, version: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise CheckpointError(
            f"{path} has format_version {version}, but only {FORMAT_VERSION} can be read. Upgrade fourfold."
        )


def _history(found: dict[str, Any]) -> History:
    validations = [Validation(**each) for each in found["validations"]]
    history = History(list(found["losses"]), validations, found["tokens"], found["seconds"])
    measured = [number for each in validations for number in (each.step, each.loss, each.accuracy or 0)]
    if not all(map(math.isfinite, (*history.losses, *measured, history.tokens))) or not 0 < history.seconds < math.inf:
        raise ValueError("it has a number that no run gives")
    return history


def read_record(folder: Path) -> tuple[dict[str, Any], bool, History]:
    """The run's identity, whether it has finished, and its history."""
    with _reading(path := folder / RECORD):
        record = json.loads(path.read_bytes())
        _check_version(path, record["format_version"])
        if not isinstance(record["finished"], bool):
            raise TypeError("finished is neither true nor false")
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
