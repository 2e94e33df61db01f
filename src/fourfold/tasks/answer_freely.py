"""Answers that an encoder-decoder writes in its own words."""

import math
from collections.abc import Sequence
from typing import Any

from fourfold.engine import Engine, Generation
from fourfold.engine.inputs import blaming
from fourfold.engine.options import resolve
from fourfold.families import Adapter
from fourfold.tasks.abilities import require
from fourfold.tasks.answer import LABEL
from fourfold.tasks.documents import Instruction, generate_pieces, input_limit
from fourfold.tasks.findings import Span


def answer_freely(
    engine: Engine,
    questions: Sequence[str],
    contexts: Sequence[str],
    top_k: int = 1,
    *,
    adapter: Adapter | None = None,
    **given: Any,
) -> list[list[Span]]:
    """Each question's likeliest answers, with their probabilities, and their offsets if the context has those words."""
    require(engine.checkpoint, "answer")
    given = {name: value for name, value in given.items() if value is not None} | {"logprobs": 0}
    if top_k > 1:
        given = {"n": top_k} | ({} if "temperature" in given else {"beams": top_k}) | given
    options = resolve(engine.checkpoint, given)
    documents = []
    for index, (question, context) in enumerate(zip(questions, contexts, strict=True)):
        with blaming(index):
            instruction = Instruction(engine, f"question: {question} context: ", input_limit(engine, options))
            (pieces,) = instruction.pieces([context])
            # With no context, the model answers from what it knows.
            documents.append(pieces if context.strip() else [(context, instruction.prompts([""])[0])])
    outputs = generate_pieces(engine, [[ids for _, ids in pieces] for pieces in documents], options, adapter)
    return [
        _ranked([piece for piece, _ in pieces], answers)[:top_k]
        for pieces, answers in zip(documents, outputs, strict=True)
    ]


def _ranked(pieces: list[str], answers: list[list[Generation]]) -> list[Span]:
    spans, offset = [], 0
    for piece, results in zip(pieces, answers, strict=True):
        for result in results:
            if text := result.text.strip():
                probability = math.exp(sum(entry.logprob for entry in result.logprobs or ()))
                found = offset + piece.find(text)
                start, end = (found, found + len(text)) if found >= offset else (None, None)
                spans.append(Span(text, start, end, LABEL, probability))
        offset += len(piece)
    # A piece that lacks the answer can be sure of "unanswerable", so among pieces, quoted answers come first.
    spans.sort(key=lambda span: (len(pieces) > 1 and span.start is None, -span.score))
    distinct: dict[str, Span] = {}
    for span in spans:
        distinct.setdefault(span.text, span)
    return list(distinct.values())
