"""The texts and token ids that every engine is given."""

import random
from dataclasses import dataclass

from benchmarks.workspace import SetupError, Workspace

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


def prepare_inputs(text: str, model: str, workspace: Workspace) -> Inputs:
    # Imported here so that the processes whose start is timed do not pay for them.
    from tokenizers import Tokenizer

    from benchmarks.text import split_sentences

    def load_tokenizer(name: str) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(workspace.checkpoint(name) / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    tokenizer = load_tokenizer("bert" if model == "distilbert" else model)  # the two share a vocabulary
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
