"""Answers that an encoder-decoder writes in its own words."""

import math
import re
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

_INSIDE_NUMBER = re.compile(r"(?<=\d)[.,]?\d|(?<=\d[.,])\d")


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
                if found := _quoted(text, piece):
                    spans.append(Span(found[0], offset + found.start(), offset + found.end(), LABEL, probability))
                else:
                    spans.append(Span(text, None, None, LABEL, probability))
        offset += len(piece)
    # A piece that lacks the answer can be sure of "unanswerable", so among pieces, quoted answers come first.
    spans.sort(key=lambda span: (len(pieces) > 1 and span.start is None, -span.score))
    distinct: dict[str, Span] = {}
    for span in spans:
        distinct.setdefault(span.text, span)
    return list(distinct.values())


def _quoted(answer: str, piece: str) -> re.Match[str] | None:
    """The first place that has the answer's words, with any white space between. "no" is not in "noon"."""
    matches = re.finditer(r"\s+".join(map(re.escape, answer.split())), piece)
    return next((match for match in matches if not any(_is_inside_word(piece, edge) for edge in match.span())), None)


def _is_inside_word(text: str, place: int) -> bool:
    """Or inside a number. Scripts with no upper case often have no spaces either, or join particles to their words."""
    around = text[place - 1 : place + 1] if 0 < place < len(text) else " "
    return all(letter.islower() or letter.isupper() for letter in around) or bool(_INSIDE_NUMBER.match(text, place))
