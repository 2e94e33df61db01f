"""What a language model makes of given tokens: their log-probabilities, or its raw logits."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fourfold.engine import Engine, Input
from fourfold.engine.inputs import blaming, checked_ids, checked_tokens, vocabulary
from fourfold.engine.options import start_token
from fourfold.engine.reductions import Logits
from fourfold.errors import InputError
from fourfold.families import Adapter, Checkpoint
from fourfold.tasks import arguments
from fourfold.tasks.abilities import require, tokenizer_of
from fourfold.tasks.generate import Text, encode_prompts

_Window = tuple[Input, list[int]]  # with the token that follows each position read


@dataclass(frozen=True)
class Score:
    token_ids: list[int]  # those that were scored: a decoder's very first token has nothing to be predicted from
    logprobs: list[float]  # one for each
    perplexity: float


def score(
    engine: Engine, texts: Sequence[Text], given: Text | Iterable[Text] | None = None, *, adapter: Adapter | None = None
) -> list[Score]:
    """`given` is read but not scored: a decoder's prefix or an encoder-decoder's source, for all texts or for each."""
    checkpoint = engine.checkpoint
    require(checkpoint, "score")
    conditions, one = ([None], True) if given is None else arguments.strings_or_ids(given)
    if not one and len(conditions) != len(texts):
        raise InputError(f"There are {len(texts)} texts and {len(conditions)} in `given`. Give one, or one for each.")
    prepare = _target_windows if checkpoint.spec.architecture == "encoder-decoder" else _continuation_windows
    groups = []
    for index, text in enumerate(texts):
        with blaming(index):
            groups.append(list(prepare(checkpoint, text, conditions[0 if one else index])))
    windows = [window for group in groups for window in group]

    def pick(rows: Logits, index: int, positions: range) -> NDArray[np.float32]:
        item, targets = windows[index]
        first = positions.start - (item.read.start if item.read else 0)
        chosen = rows[np.arange(len(rows)), targets[first : first + len(rows)]]
        return chosen - np.fromiter(engine.reductions.log_sum_exp(rows), np.float32)

    outputs = iter(engine.forward("tokens", (item for item, _ in windows), adapter, pick))
    scores = []
    for group in groups:
        logprobs = [value for _ in group for value in next(outputs).tolist()]
        loss = -math.fsum(logprobs) / len(logprobs)
        perplexity = math.inf if loss > 709 else math.exp(loss)  # the most that a float holds
        scores.append(Score([token for _, targets in group for token in targets], logprobs, perplexity))
    return scores


def logits(
    engine: Engine,
    token_ids: Sequence[int],
    decoder_ids: Sequence[int] | None = None,
    *,
    adapter: Adapter | None = None,
) -> Logits:
    """One sequence's logits, [positions, vocabulary]. `decoder_ids` includes the decoder's start token."""
    require(engine.checkpoint, "logits")
    architecture = engine.spec.architecture
    if architecture == "encoder-decoder" and decoder_ids is None:
        raise InputError("An encoder-decoder's logits are its decoder's. Give decoder_ids, from the start token on.")
    if architecture != "encoder-decoder" and decoder_ids is not None:
        raise InputError(f"decoder_ids is for an encoder-decoder, and this model's architecture is {architecture}.")
    item = Input(token_ids) if decoder_ids is None else Input(decoder_ids, source=token_ids)
    return engine.forward("tokens", [item], adapter)[0]


def _target_windows(checkpoint: Checkpoint, text: Text, given: Text | None) -> Iterator[_Window]:
    if given is None:
        raise InputError("An encoder-decoder scores a text as the output for a source. Pass the source as `given`.")
    spec = checkpoint.spec
    (source,) = encode_prompts(checkpoint, [given])
    source = checked_tokens(source, vocabulary(spec, spec.encoder), spec.context, "source")
    ids = tokenizer_of(checkpoint).encode_target(text) if isinstance(text, str) else text
    targets = checked_tokens(ids, vocabulary(spec, spec.decoder), spec.context, "text").tolist()
    yield Input([start_token(checkpoint), *targets[:-1]], source=source), targets


def _continuation_windows(checkpoint: Checkpoint, text: Text, given: Text | None) -> Iterator[_Window]:
    """Past the context, windows overlap by half, so every token is predicted from at least half a context."""
    spec = checkpoint.spec
    before, after = (checked_ids(ids, vocabulary(spec, spec.decoder)) for ids in encode_both(checkpoint, text, given))
    ids, first = (before + after).tolist(), max(1, len(before))
    if first >= len(ids):
        raise InputError(
            "There is nothing to score: a token is predicted from those before it, so the text needs two tokens, "
            "or one and `given`."
        )
    bos = ids[:1] if ids[0] == checkpoint.generation.get("bos_token_id") else []  # such a model needs it in each window
    while first < len(ids):
        stop = min(len(ids), max(spec.context + 1, first + spec.context // 2))
        start = max(0, stop - 1 - spec.context)
        window = bos + ids[start + len(bos) : stop - 1]
        yield Input(window, range(first - 1 - start, len(window))), ids[first:stop]
        first = stop


def encode_both(checkpoint: Checkpoint, text: Text, given: Text | None) -> tuple[Sequence[int], Sequence[int]]:
    """A decoder's ids for `given` and for the text that goes straight on from it."""
    if given is None:
        return [], tokenizer_of(checkpoint).encode(text) if isinstance(text, str) else text
    before = tokenizer_of(checkpoint).encode_start(given) if isinstance(given, str) else given
    if not isinstance(text, str):
        return before, text
    tokenizer = tokenizer_of(checkpoint)
    if isinstance(given, str):
        both = tokenizer.encode_start(given + text)
        if len(both) > len(before) and both[: len(before)] == before:  # unless a token straddles the two
            return before, both[len(before) :]
    return before, tokenizer.encode_rest(text)
