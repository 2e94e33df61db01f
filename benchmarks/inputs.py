"""The texts and token ids that every engine is given."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.workspace import SetupError, Workspace

if TYPE_CHECKING:
    from tokenizers import Tokenizer

QUERY = "Which rivers flow through central Europe?"
REVIEW = "The plot wanders at times, yet the cast is warm, witty and a joy to watch."
SENTENCE = (
    "The city council agreed to build a new bridge so that people from both sides of the river could walk to work."
)
TRANSLATION_PREFIX = "translate English to French: "
# Both sides are given when logits are compared, so that every engine is scored at the same positions.
TRANSLATED_PAIRS = (
    (SENTENCE, "Le conseil municipal a accepté de construire un nouveau pont pour que tous puissent aller à pied."),
    (REVIEW, "L'intrigue s'égare parfois, mais les acteurs sont chaleureux, spirituels et agréables à regarder."),
    (QUERY, "Quels fleuves traversent l'Europe centrale?"),
    ("Prices rose by four percent last year.", "Les prix ont augmenté de quatre pour cent l'année dernière."),
)
BULK_SENTENCES = 512
LONGEST_PROMPT = 4096
LONGEST_SENTENCE = 200  # tokens; within every model's limit, so that no engine truncates or splits


@dataclass(frozen=True)
class Inputs:
    """One model's share of the text."""

    sentences: list[str]
    token_ids: list[int]  # the start of the text, without special tokens
    article: str  # 600 tokens with the special ones


def load_tokenizer(model: str, checkpoint: Callable[[str], Path]) -> "Tokenizer":
    from tokenizers import Tokenizer  # here, so that the processes whose start is timed do not all pay for it

    # DistilBERT ships no tokenizer.json and shares BERT's vocabulary.
    tokenizer = Tokenizer.from_file(str(checkpoint("bert" if model == "distilbert" else model) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def prepare_inputs(text: str, model: str, workspace: Workspace) -> Inputs:
    from benchmarks.text import split_sentences  # likewise

    tokenizer = load_tokenizer(model, workspace.checkpoint)
    token_ids = tokenizer.encode(text[: 20 * LONGEST_PROMPT], add_special_tokens=False).ids[:LONGEST_PROMPT]
    shuffled = split_sentences(text)
    random.Random(0).shuffle(shuffled)
    sentences = [s for s in shuffled[: 2 * BULK_SENTENCES] if len(tokenizer.encode(s)) <= LONGEST_SENTENCE]
    if len(sentences) < BULK_SENTENCES or len(token_ids) < LONGEST_PROMPT:
        raise SetupError(
            f"The text has {len(sentences)} usable sentences and {len(token_ids)} tokens, but the cases need "
            f"{BULK_SENTENCES} and {LONGEST_PROMPT}. Give about 80 kB of prose or more."
        )
    return Inputs(sentences[:BULK_SENTENCES], token_ids, tokenizer.decode(token_ids[:598]))
