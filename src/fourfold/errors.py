"""The errors that bad input raises. Each message gives the cause and the fix."""

import reprlib


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 128 else f"a number of {x.bit_length():,} bits"  # repr refuses the longest


_BRIEF = _Brief()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 80, 80


def shown(value: object) -> str:
    """A caller's value for a message: short, however long or deeply nested it is."""
    return _BRIEF.repr(value)


class Error(Exception):
    """Something the caller can put right.

    Where one item of a list is at fault, `index` is its place there and `reason` is the message without that place.
    """

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.index = index

    def __str__(self) -> str:
        return self.reason if self.index is None else f"Item {self.index}: {self.reason}"


class CheckpointError(Error):
    """A model or adapter is missing, damaged or not supported."""


class InputError(Error, ValueError):
    """A text, token id or option cannot be used."""


class TaskError(Error):
    """This kind of model cannot do the task."""


class TrainingError(Error):
    """A run had to stop. Its last checkpoint is intact."""
