"""Which tokens make up each word of a text, and which characters.

A tokenizer's own words will not do alone: to SentencePiece "Lisbon." is one, and so is a whole Chinese sentence.
"""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from fourfold.families.tokenizer import Tokenizer
from fourfold.tasks.windows import stretches

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana and Han. Each of their tokens counts as a word.
_UNSPACED = (
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"
)
_JOINER = "\u200d"
# What belongs to the character before it, as Unicode's marks do: that joiner, a soft hyphen, a skin tone, and the later
# letters of a Korean syllable that is stored in parts.
_ATTACHED = re.compile(f"[{_JOINER}\u00ad\U0001f3fb-\U0001f3ff\u1160-\u11ff]")


@dataclass(frozen=True)
class Words:
    """A text's token ids and, for each word, its first token and its characters."""

    ids: list[int]
    firsts: NDArray[np.intp]
    starts: NDArray[np.intp]
    ends: NDArray[np.intp]


def split_words(tokenizer: Tokenizer, text: str) -> Words:
    ids: list[int] = []
    tables = []
    skipped = _dropped_start(tokenizer, text)
    for start, part in stretches(text[skipped:]):
        offset = skipped + start
        encoding = tokenizer.backend.encode(part, add_special_tokens=False)
        tables.append(
            np.array(_words(tokenizer, encoding, part), np.intp).reshape(-1, 3) + np.array([len(ids), offset, offset])
        )
        ids += encoding.ids
    return Words(ids, *np.concatenate(tables).T)


def _dropped_start(tokenizer: Tokenizer, text: str) -> int:
    """How many control characters the normaliser drops from the start. SentencePiece's then shifts every offset."""
    normalizer, count = tokenizer.backend.normalizer, 0
    while normalizer is not None and count < len(text) and unicodedata.category(text[count]) == "Cc":
        if normalizer.normalize_str(f"a{text[count]}a") != normalizer.normalize_str("aa"):
            break
        count += 1
    return count


def _words(tokenizer: Tokenizer, encoding: Encoding, text: str) -> list[list[int]]:
    """Each word's [first token, start, end]."""
    # WordPiece marks the pieces that continue a word, and its models were trained on those words.
    marks_pieces = bool(getattr(tokenizer.backend.model, "continuing_subword_prefix", None))
    words: list[list[int]] = []
    owner = blank = blank_owner = None
    for token, ((start, end), word) in enumerate(zip(encoding.offsets, encoding.word_ids, strict=True)):
        while start < end and text[start].isspace():
            start += 1
        while start < end and text[end - 1].isspace():
            end -= 1
        if start == end:
            blank, blank_owner = token, word
            continue
        while end < len(text) and _kind(text[end]) == "mark":  # an accent that the normaliser dropped, say
            end += 1
        if words and _continues(text, words[-1][2], start, word == owner, marks_pieces):
            words[-1][2] = max(end, words[-1][2])
        else:
            # A lone space token before a word is that word's first, where training put the label.
            words.append([blank if blank is not None and blank_owner == word else token, start, end])
        owner, blank = word, None
    return words


def _continues(text: str, end: int, start: int, same_owner: bool, marks_pieces: bool) -> bool:
    """Whether the token that begins at `start` belongs to the word that ends at `end`."""
    if start < end:  # another byte of the same character, or a mark on it
        return True
    if not same_owner or (start > end and any(map(str.isspace, text[end:start]))):
        return start == end and _kind(text[end - 1]) == "mark" and _joins(text[end - 1], text[start])
    before, after = _kind(text[end - 1]), _kind(text[start])
    if "unspaced" in (before, after):
        return False
    return marks_pieces or (before == "letter" == after) or (before == "mark" and _joins(text[end - 1], text[start]))


def _joins(mark: str, following: str) -> bool:
    """A joiner binds emoji together, and a vowel sign or an accent lies inside its word."""
    return mark == _JOINER or (_kind(following) == "letter" and mark < "\ufe00")


@lru_cache(maxsize=4096)
def _kind(character: str) -> Literal["letter", "unspaced", "mark", "other"]:
    if unicodedata.category(character)[0] == "M" or _ATTACHED.match(character):
        return "mark"
    if re.match(_UNSPACED, character):
        return "unspaced"
    return "letter" if character.isalnum() else "other"
