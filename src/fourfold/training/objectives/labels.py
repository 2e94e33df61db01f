"""What the labels in a file mean: classes, sets of classes or numbers, and whether the model knows them already."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fourfold.errors import InputError
from fourfold.families import Checkpoint
from fourfold.families.weights import listed
from fourfold.spec import HeadName
from fourfold.storage import log
from fourfold.tasks.arguments import describe
from fourfold.training.records import Record, Table

# transformers' problem types
ONE, SEVERAL, NUMBER = "single_label_classification", "multi_label_classification", "regression"

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_WRITTEN_NUMBER = re.compile(r"[-+]?\d*([.,])?\d+ ?%?", re.ASCII)  # as a spreadsheet may show it
_MOST_CLASSES = 2**16


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    problem: str = ONE
    numbered: bool = False  # the data gives a label's place among the names

    @cached_property
    def places(self) -> dict[str, int]:
        return {str(place) if self.numbered else name: place for place, name in enumerate(self.names)}

    def place(self, value: Any) -> int:
        if (name := _name(value)) not in self.places:
            raise InputError(
                f"The label {name!r} is not one of {listed(self.places, 20)}. Correct it, or give --labels."
            )
        return self.places[name]

    def target(self, value: Any) -> NDArray[np.int32 | np.float32]:
        """A whole text's target."""
        if self.problem == ONE:
            return np.array([self.place(value)], np.int32)
        row = np.zeros((1, len(self.names)), np.float32)
        if self.problem == SEVERAL and (len(self.names) > 1 or isinstance(value, list)):
            row[0, [self.place(each) for each in (value if isinstance(value, list) else [value])]] = 1
        elif _NUMBER.fullmatch(name := _name(value)) and abs(float(name)) < np.finfo(np.float32).max:
            row[0] = float(name)
        else:
            raise InputError(f"The label is {describe(value)}, but the others are numbers. Correct it.")
        return row


def labels_of(checkpoint: Checkpoint) -> Labels:
    """As inference reads the checkpoint's head."""
    stated = checkpoint.problem_type if "classes" in checkpoint.spec.heads else ONE
    return Labels(checkpoint.labels, stated or (SEVERAL if len(checkpoint.labels) == 1 else ONE))


def find_labels(table: Table, head: HeadName, given: Sequence[str] | None, checkpoint: Checkpoint) -> Labels:
    table.require_targets("the labels")
    found: set[str] = set()
    for record in table.records:
        with record.blamed():
            found.update(
                map(_name, values(record) if head == "tags" or isinstance(record.target, list) else [record.target])
            )
    several = head == "classes" and any(isinstance(record.target, list) for record in table.records)
    problem = SEVERAL if several else ONE
    known = checkpoint.labels if head in checkpoint.spec.heads else ()
    numbers = [float(name) for name in found] if all(map(_NUMBER.fullmatch, found)) else []
    if several and found <= {"0", "1"} and all(len(values(record)) > 1 for record in table.records):
        raise InputError("The labels look like rows of 0s and 1s. List the labels that apply to each text instead.")
    if given:
        return Labels(tuple(given), problem, numbered=bool(numbers) and not found <= set(given))
    if numbers and head == "classes" and not several:
        if len(known) == 1:  # a reranker, or a regression model
            own = labels_of(checkpoint)
            return own if min(numbers) >= 0 and max(numbers) <= 1 else Labels(known, NUMBER)
        if not all(number.is_integer() for number in numbers):
            return Labels(("score",), NUMBER)
    if len(known) > 1 and (found <= set(known) or found == set(map(str, range(len(known))))):
        return Labels(known, problem, numbered=not found <= set(known))
    if not 2 - several <= len(found) <= _MOST_CLASSES:
        raise InputError(
            f"The data has {len(found):,} different labels ({listed(sorted(found))}), but there must be from 2 to "
            f"{_MOST_CLASSES:,}. Check that --target-column names the right column."
        )
    if not numbers:
        _refuse_mistyped(table, found)
    names = sorted(found, key=lambda name: (float(name) if numbers else name != "O", name))
    log.info("The labels are %s.", listed(names, 20))
    return Labels(tuple(names), problem)


def _refuse_mistyped(table: Table, found: set[str]) -> None:
    """Each would otherwise become a class of its own."""
    meant = "If these are the classes that you mean, list them in --labels."
    spellings: dict[str, str] = {}
    for name in sorted(found):
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            raise InputError(f"The labels {other!r} and {name!r} look like one label. Spell them alike. {meant}")
    written = [match for name in found if (match := _WRITTEN_NUMBER.fullmatch(name))]
    if 2 * len(written) > len(found) and any(match[1] for match in written):
        record = next(each for each in table.records if not _NUMBER.fullmatch(str(each.target).strip()))
        raise InputError(
            f"{record.place}: The labels look like scores, but {record.target!r} is not a number such as 0.5. "
            f"Correct it. {meant}"
        )


def values(record: Record, part: str = "target") -> list[Any]:
    """A cell that holds a list. In a CSV file its items are separated by spaces."""
    value = getattr(record, part)
    return value.split() if isinstance(value, str) else value if isinstance(value, list) else [value]


def _name(value: Any) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)) or not str(value).strip():
        raise InputError("The label is empty. Fill it in, or remove the row.")
    if not isinstance(value, str | int | float):
        raise InputError(f"The label is {describe(value)}. It must be a name or a number.")
    return re.sub(r"^(-?\d+)\.0*$", r"\1", str(value).strip())
