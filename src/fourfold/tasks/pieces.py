"""Cut a document that is too long for a model into pieces, at the strongest boundaries that will do."""

import re
from collections.abc import Callable

Measure = Callable[[list[str]], list[int]]  # how many tokens each text has

_CLOSERS = "\"'”’»)\\]"
# A full stop ends no sentence after an initial or a common abbreviation.
_SHORT_FORMS = r"""
[^\W\d_] Mr Mrs Ms Dr St Mt Jr Sr Prof Gen Gov Sen Rep Rev Capt Lt Col Inc Ltd Corp Dept Sept vs approx incl Mme Nr bzw
"""
# Nor after a small number where that counts the items of a list, or is an ordinal as German writes them.
_BEFORE_ORDINALS = "am im vom zum zur beim bis und der die das den dem des ein eine sein seine seinen seinem ihr ihren"
_AFTER_ORDINALS = "Jahrhundert Januar Februar März Mai Juni Juli Oktober Dezember"
_COUNTING = ["^", r"\n", r"[\s,:]\s", r"\w{4}\.\s", *(rf"\b(?i:{word})\s" for word in _BEFORE_ORDINALS.split())]
_GOES_ON = [rf"\b{word}" for word in _SHORT_FORMS.split()] + [at + r"\d" * size for at in _COUNTING for size in (1, 2)]
_STOP = "[.!?…؟।]" + "".join(rf"(?<!{ending}\.)" for ending in _GOES_ON)
_STOP += rf"(?!(?<=\d\.) (?:{'|'.join(_AFTER_ORDINALS.split())})s?\b)"

# A piece ends where one of these matches ends, so the white space stays with the piece before it.
_PARAGRAPH = r"\n[^\S\n]*\n\s*|\n[^\S\n]*(?=(?:[-*•]|\d\d?[.)]) )"  # or an item of a list
_SENTENCE = (
    # What follows may begin in lower case or with a digit only if the last word is too long for an abbreviation.
    rf"{_STOP}(?:(?<=[^\W\d_]{{4}}[.?])\s+|[{_CLOSERS}]*\s++(?![a-z\d]))|[。！？]+[{_CLOSERS}」』]*\s*"
)
_BOUNDARIES = (_PARAGRAPH, _SENTENCE, r"\n\s*", r"[,;:]\s+|[，；、]", r"\s+")
_SENTENCE_LEVEL = 2  # how many of those lie between sentences, not within one


def has_several_sentences(text: str) -> bool:
    return any((match := re.search(boundary, text)) and match.end() < len(text) for boundary in (_SENTENCE, _PARAGRAPH))


def split(text: str, measure: Measure, limit: int, by_sentence: bool = False) -> list[str]:
    """Pieces of at most `limit` tokens that join to the text. They are about equal, or else a sentence each."""
    return _split(text, measure([text])[0], measure, limit, 0, _SENTENCE_LEVEL if by_sentence else 0)


def _split(text: str, size: int, measure: Measure, limit: int, level: int, apart: int) -> list[str]:
    if (size <= limit and level >= apart) or len(text) == 1:
        return [text]
    if level < len(_BOUNDARIES):
        ends = [match.end() for match in re.finditer(_BOUNDARIES[level], text) if match.end() < len(text)]
    else:
        ends = [len(text) // 2]
    if not ends:
        return _split(text, size, measure, limit, level + 1, apart)
    parts = [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
    sizes = measure(parts)
    if level >= apart:
        packed = _pack(parts, sizes, limit)
        if 1 < len(packed) < len(parts):
            parts, sizes = packed, measure(packed)  # joined, texts can have more tokens than they had apart
    deeper = (_split(part, size, measure, limit, level + 1, apart) for part, size in zip(parts, sizes, strict=True))
    return [piece for pieces in deeper for piece in pieces]


def _pack(parts: list[str], sizes: list[int], limit: int) -> list[str]:
    """Join neighbours into pieces near one size, so that the last is not a scrap."""
    left = sum(sizes)
    groups: list[list[str]] = []
    filled = aim = 0.0
    for part, size in zip(parts, sizes, strict=True):
        if filled >= aim or filled + size > limit:
            groups.append([])
            filled, aim = 0, left / max(1, -(-left // limit))
        groups[-1].append(part)
        filled, left = filled + size, left - size
    return ["".join(group) for group in groups]
