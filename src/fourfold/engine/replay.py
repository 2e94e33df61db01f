"""Which tokens each layer has to run, so that a prompt's last token comes out right.

A windowed layer needs nothing of an old token but a row of its window, and that row needs one more window of the
layer below. So windows can be rebuilt from a bounded tail, whatever the prompt's length. That lets a causal
encoder-decoder's decoder skip most of a prompt, and lets any model resume from a prefix whose windows are gone.
"""

from dataclasses import dataclass
from typing import Literal

from fourfold.spec import Reach

Mode = Literal["exact", "window", "full"]
Floors = tuple[int, int]  # as `Span.floors`


@dataclass(frozen=True, slots=True)
class Replay:
    """A sequence's plan. The fields after `start` are those of its spans."""

    start: int = 0  # the first position that is run
    kept: int = 0
    needed: int = 0
    floors: Floors = (0, 0)


def plan(reach: Reach, mode: Mode, kept: int, needed: int, prompt: int) -> Replay:
    """For a sequence whose pages hold `kept` positions, and which has no windows.

    Output is wanted from `needed` on. In "window" mode, windows start one window before the end of what is kept, and
    the decoder's one window before the end of the `prompt`: tokens there see less than they should.
    """
    if mode == "full":
        needed = min(needed, kept)
    start, decoder_floor = max(0, min(kept, needed - reach.upper) - reach.lower), 0
    if mode == "window":
        size = reach.window + 1
        decoder_floor = max(0, prompt - size) if reach.upper else 0
        resumed = kept - size if reach.lower else kept
        start = max(start, min(resumed, decoder_floor) if reach.upper else resumed)
    return Replay(start, kept, needed, (start, max(start, decoder_floor)))


def again(reach: Reach, kept: int, needed: int, floors: Floors) -> Replay:
    """For a sequence that lost its windows halfway. It must see just what it did before: nothing below `floors`."""
    start = max(floors[0], plan(reach, "exact", kept, needed, 0).start)
    return Replay(start, kept, needed, (start, max(start, floors[1])))


def repeatable(reach: Reach, first: Replay, kept: int) -> Replay:
    """What can be repeated of a sequence's first plan, now that its pages hold `kept` positions.

    If some of its hit has been evicted since, that has to be run, and so the windows no longer begin within it.
    """
    return first if kept >= first.kept else Replay(floors=(0, first.floors[1] if reach.upper else 0))


def resume(replay: Replay, mode: Mode, position: int, floors: Floors) -> Replay | None:
    """The plan, given windows that were saved at `position`. None if they hold less than it would rebuild."""
    if mode != "window":
        return Replay(position, replay.kept, replay.needed, floors)
    if floors[1] > replay.floors[1]:
        return None
    skips_on = replay.floors[1] > position
    return Replay(position, replay.kept, replay.needed, (floors[0], replay.floors[1]) if skips_on else floors)
