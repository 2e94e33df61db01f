"""The checks between a caller's ids and the kernels, which trust what they are given."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fourfold.engine.pages import Ints
from fourfold.errors import Error, InputError, shown
from fourfold.spec import ModelSpec, Stack

_PLAIN = {int}


@dataclass(slots=True)
class Input:
    """One sequence of a forward pass."""

    tokens: Sequence[int]
    read: range | None = None  # the positions whose output is wanted, or that a pooling head pools. None: all
    segments: Sequence[int] | None = None
    source: Sequence[int] | None = None  # for a head on an encoder-decoder's decoder


@contextmanager
def blaming(index: int) -> Iterator[None]:
    """Say which item of a list an error is about."""
    try:
        yield
    except Error as error:
        error.index = index
        raise


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def checked_ids(ids: Any, count: int, kind: str = "token") -> Ints:
    """A private copy of ids that are all whole numbers below `count`."""
    if type(ids) is not list:
        if isinstance(ids, np.ndarray) and ids.ndim == 1:
            ids = ids.tolist()
        elif not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
            raise InputError(f"Expected a list of {kind} ids, not {type(ids).__name__}.")
    packed = type(ids) is array and ids.typecode == "i"
    if not packed and set(map(type, ids)) != _PLAIN:
        for position, value in enumerate(ids):
            if not is_integer(value):
                raise InputError(f"A {kind} id must be a whole number, but position {position} holds {shown(value)}.")
    try:  # in a third of the time of min, max and a signed array
        unsigned = array("I", ids.tobytes() if packed else ids)
        if not ids or unsigned[np.frombuffer(unsigned, np.uint32).argmax()] < count:
            return array("i", unsigned.tobytes())
    except OverflowError:
        pass
    position, value = next((position, value) for position, value in enumerate(ids) if not 0 <= value < count)
    raise InputError(
        f"The {kind} id {shown(int(value))} at position {position} is out of range: "
        f"this model has ids 0 to {count - 1}. Use the ids of its own tokenizer."
    )


def vocabulary(spec: ModelSpec, stack: Stack | None) -> int:
    """How many token ids a stack takes. A causal encoder-decoder's decoder takes what its encoder does."""
    assert stack is not None
    if stack.embedding is None:
        return vocabulary(spec, spec.encoder)
    return stack.embedding.vocabulary or spec.vocabulary


def checked_tokens(ids: Any, count: int, context: int, name: str = "input") -> Ints:
    """A whole sequence: not empty, and within the context."""
    tokens = checked_ids(ids, count)
    if not tokens:
        raise InputError(f"The {name} has no tokens. Give at least one.")
    if len(tokens) > context:
        raise InputError(
            f"The {name} has {len(tokens)} tokens, but this model's context is {context}. "
            f"Remove {len(tokens) - context} tokens."
        )
    return tokens


def checked_read(read: Any, length: int) -> range:
    if read is None:
        return range(length)
    if type(read) is not range or read.step != 1 or not 0 <= read.start < read.stop <= length:
        raise InputError(
            f"`read` must be a range of one or more consecutive positions below {length}, not {shown(read)}."
        )
    return read


def checked_segments(segments: Any, count: int, length: int) -> Ints:
    checked = checked_ids(segments, max(1, count), "segment")
    if len(checked) != length:
        raise InputError(f"There are {len(checked)} segment ids for {length} tokens. Give one for each token.")
    return checked
