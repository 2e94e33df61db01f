"""The batches that stand for each phase. They have the positions that the engine would plan, but no pages."""

from __future__ import annotations

from dataclasses import dataclass

from fourfold.batch import Batch, Span
from fourfold.engine import replay
from fourfold.spec import HeadName, ModelSpec

_FAR = 2**60


@dataclass(frozen=True)
class Run:
    program: str
    batch: Batch


def main_head(spec: ModelSpec) -> HeadName:
    """That of the task that a model which does not generate was tuned for."""
    names: tuple[HeadName, ...] = ("classes", "tags", "spans", "embedding", *spec.heads)
    return next(name for name in names if name in spec.heads)


def positions_read(spec: ModelSpec, length: int) -> range:
    """Those whose output a prompt needs."""
    pooling = ("last",) if spec.generates else spec.heads[main_head(spec)].pooling
    return range(length)[-1:] if pooling == ("last",) else range(1 if pooling == ("first",) else length)


def prefill(spec: ModelSpec, length: int, mode: replay.Mode) -> list[Run]:
    """A whole prompt. An encoder-decoder's is its source, which a head on its decoder reads once more."""
    tokens, read = range(length), positions_read(spec, length)
    program = "tokens" if spec.generates else main_head(spec)
    runs = []
    if spec.architecture == "encoder-decoder" and spec.heads[program].stack == "decoder":
        runs.append(Run("source", Batch([Span(tokens, range(0))])))
        if spec.generates:
            return runs
    plan = replay.plan(spec.reach, mode if spec.generates else "exact", 0, read.start, length)
    span = Span(tokens, read, source_length=length, needed=plan.needed, floors=plan.floors)
    return [*runs, Run(program, Batch([span]))]


def prompt_token(spec: ModelSpec, mode: replay.Mode) -> list[Run]:
    """One token of a long prompt, too far from its end for a decoder to replay."""
    if not spec.generates or spec.architecture == "encoder-decoder":
        return prefill(spec, 1, mode)
    return [Run("tokens", Batch([Span([0], range(0), needed=0 if mode == "full" else _FAR)]))]


def decode(spec: ModelSpec, length: int) -> list[Run]:
    """The last token of a sequence of that length, after a source as long."""
    return [Run("tokens", Batch([Span([0], range(1), length - 1, source_length=length)]))] if spec.generates else []
