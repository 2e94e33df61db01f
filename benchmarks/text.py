"""The prose that the benchmark reads."""

import re
import sys
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the peers' environments have no fourfold
    from fourfold import Model


def builtin_prose() -> str:
    """The plain paragraphs of the language reference that ships with Python, one a line."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    paragraphs = (" ".join(block.split()) for block in blocks if block[:1].isupper() and block.rstrip().endswith("."))
    return "\n".join(dict.fromkeys(paragraphs))


def split_sentences(text: str) -> list[str]:
    """Sentences of 3 to 80 words. A line break ends one only after punctuation, so wrapped text works too."""
    pieces = re.split(r"(?<=[.!?])[\"'’”]?\s+(?![a-z])|(?<=[:;])\n|\n\n", text)
    return [" ".join(words) for words in map(str.split, pieces) if 3 <= len(words) <= 80]


def encode(model: "Model", text: str) -> list[int]:
    assert model.checkpoint.tokenizer
    return model.checkpoint.tokenizer.encode(text)


def first_tokens(model: "Model", text: str, count: int) -> list[int]:
    """Exactly so many, so that no figure is for a shorter text than it claims."""
    if len(ids := encode(model, text[: 20 * count])) < count:
        sys.exit(f"The text has {len(ids):,} tokens, but {count:,} are needed. Give a longer one.")
    return ids[:count]
