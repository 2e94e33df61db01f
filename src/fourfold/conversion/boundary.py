"""Where the encoder ends.

Heads that copy from far back need keys that the layers just below them work out, and which no linear map of a lower
state gives. So the search starts at the last layer with a strong copying head, and goes up until copying survives.
Perplexity would not show its loss.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fourfold.conversion.budget import Deadline
from fourfold.conversion.fit import Fit, fit
from fourfold.conversion.student import Segment, Student
from fourfold.conversion.teacher import Recording, Teacher
from fourfold.storage import log

_LOWEST, _USUAL, _HIGHEST = 0.5, 0.6, 0.8  # shares of the layers, for the first candidate
_STRONG = 0.85  # of the best head's attention to the token to be copied
_COPIES = 0.3  # less of that attention, or of tokens copied, and the model has no copying to keep
_KEPT = 0.5  # of the tokens that the original copies. A fit to more text, and distillation, win back most of the rest
_AMPLE = 20  # tokens for each channel of the model. A first fit to fewer is expected to keep less
_CANDIDATES = 3


def searched(teacher: Teacher) -> range:
    """Every boundary that leaves some layer to convert, from half depth up."""
    last = max(filter(teacher.outreaches_window, range(len(teacher.layers))))
    return range(min(last, max(1, int(_LOWEST * len(teacher.layers)))), last + 1)


def candidates(teacher: Teacher) -> range:
    """From the teacher's habits on a drill."""
    allowed, layers = searched(teacher), len(teacher.layers)
    scores = {
        index: float(teacher.habits[index].copying.max()) / max(1, teacher.habits[index].copies) for index in allowed
    }
    best = max(scores.values())
    strong = max(index for index, score in scores.items() if score >= _STRONG * best)
    first = min(strong, int(_HIGHEST * layers)) if best >= _COPIES else round(_USUAL * layers)
    step = max(1, layers // 16)
    return range(min(max(first, allowed.start), allowed[-1]), allowed.stop, step)[:_CANDIDATES]


def choose(
    teacher: Teacher,
    recordings: Sequence[Recording],
    drill: Recording,
    boundaries: range,
    widths: tuple[int, int],
    deadline: Deadline,
) -> tuple[Fit, int]:
    """The fit at the first boundary that copies well enough, or else at the best that there was time to try.

    With the number of fits that were made.
    """
    original = _copied(teacher, drill, drill.final[teacher.window :])
    needed, tried = _KEPT * min(1, sum(map(len, recordings)) / (_AMPLE * teacher.spec.width)) ** 0.5, []
    for boundary in boundaries:
        found = fit(teacher, recordings, boundary, *widths)
        if len(boundaries) == 1 or original < _COPIES:
            return found, 1
        final = Student(teacher, found.design)(found.weights, [Segment(drill, teacher.window, len(drill))])
        tried.append((kept := _copied(teacher, drill, final) / original, found))
        log.info("With %d encoder layers, a first fit keeps %.0f%% of the copying from afar.", boundary, 100 * kept)
        if kept >= needed or not deadline.left:
            break
    return max(tried, key=lambda each: each[0])[1], len(tried)


def _copied(teacher: Teacher, drill: Recording, final: Tensor) -> float:
    """The share of the drill's repeated tokens that are foreseen, from the states beyond its first window."""
    tokens, places = torch.tensor(drill.document.tokens), torch.tensor(drill.document.copied).nonzero()[:, 0]
    guesses = (final[places - teacher.window] @ teacher.table.T).argmax(1)
    return float((guesses == tokens[places + 1]).sum()) / max(1, len(places))
