"""What each token reads: a model's attention weights, by layer and head."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fourfold.batch import Rows, Span
from fourfold.engine import Engine, replay
from fourfold.engine.inputs import checked_tokens, is_integer, vocabulary
from fourfold.engine.options import start_token
from fourfold.engine.text import Speller
from fourfold.errors import Error, InputError, TaskError
from fourfold.families import Adapter, Checkpoint
from fourfold.spec import ModelSpec
from fourfold.tasks import arguments
from fourfold.tasks.abilities import obstacle, tokenizer_of
from fourfold.tasks.attention.result import Attention, Layer, Tokens
from fourfold.tasks.generate import generate
from fourfold.tasks.score import encode_both
from fourfold.tasks.windows import Frames

__all__ = ["MOST_TOKENS", "Attention", "attention"]

MOST_TOKENS = 4096  # of a text or a target. The work grows as their square

_CHARACTERS_PER_TOKEN = 32  # several times what ordinary text spends on one
_CHARACTER_TOKENS = 4  # the most that one character is spread over


def attention(
    checkpoint: Checkpoint,
    engine: Callable[[], Engine],
    mode: replay.Mode,
    text: Any,
    target: Any,
    layers: Iterable[int] | None,
    threads: int,
    adapter: Adapter | None,
    options: dict[str, Any],
) -> Attention:
    """The engine is asked for only if a target must be generated, since opening one packs the weights."""
    spec = checkpoint.spec
    has_source, chosen = spec.architecture == "encoder-decoder", _numbers(spec, layers)
    options = {name: value for name, value in options.items() if value is not None}
    if spec.decoder is None and (target is not None or options):
        raise TaskError(
            f"{checkpoint.source} is an encoder, which writes nothing, so {next(iter(options), 'target')} has no use. "
            "Leave it out, or use a decoder such as openai-community/gpt2."
        )
    if target is not None and options:
        raise InputError(f"{next(iter(options))} is for generating a target, and one is given. Leave one of them out.")
    prompt, segments, written = _encoded(checkpoint, text, target)
    if target is None and (options or (has_source and not obstacle(checkpoint, "generate"))):
        written = _generated(engine(), prompt, adapter, options)
    read = prompt if has_source else prompt + written
    _refuse_long(max(len(read), len(written)), spec.context, "With what is written there are")
    span, decoded = Span(read, range(len(read)), segments=segments), None
    if has_source:  # a classifier writes nothing: its decoder reads the text again
        decoded = [start_token(checkpoint), *(written or prompt)[:-1]]

    from fourfold.tasks.attention.watch import watched  # it imports PyTorch

    found = watched(checkpoint, span, decoded, chosen, adapter, threads)
    return Attention(
        model=checkpoint.source,
        architecture=spec.architecture,
        layers=tuple(_with_replay(layer, spec, mode, len(prompt)) for layer in found),
        sequence=_spelt(checkpoint, read),
        target=_spelt(checkpoint, decoded) if decoded else None,
        written=_spelt(checkpoint, written),
        replay=mode,
        threads=threads,
    )


def _with_replay(layer: Layer, spec: ModelSpec, mode: replay.Mode, prompt: int) -> Layer:
    """As the engine would run the prompt with nothing cached."""
    if spec.architecture != "causal-encoder-decoder" or layer.group != "decoder":
        return layer
    assert spec.encoder and spec.decoder
    plan = replay.plan(spec.reach, mode, 0, prompt - 1, prompt)
    span = Span(range(prompt), range(prompt - 1, prompt), needed=plan.needed, floors=plan.floors)
    taken: Sequence[Rows] = spec.reach.levels or ["tokens"] * len(spec.decoder.layers)
    given: list[Rows] = [*taken[1:], "read"]
    return replace(layer, replayed=span.positions(given[layer.number - len(spec.encoder.layers)]))


def _numbers(spec: ModelSpec, layers: Any) -> frozenset[int]:
    depths = [len(stack.layers) for stack in spec.stacks.values()]
    every = range(max(depths) if spec.architecture == "encoder-decoder" else sum(depths))
    listed = every if layers is None else layers if isinstance(layers, Iterable) else [layers]
    asked = set()
    for number in listed:
        if not is_integer(number) or number not in every:
            raise InputError(f"layers must list numbers from 0 to {every[-1]}, not {arguments.describe(number)}.")
        asked.add(number)
    if not asked:
        raise InputError("layers is empty. Leave it out for all of them.")
    return frozenset(asked)


def _encoded(checkpoint: Checkpoint, text: Any, target: Any) -> tuple[list[int], Sequence[int] | None, list[int]]:
    """The text's ids, their segments if it is a pair, and the target's ids."""
    spec, segments = checkpoint.spec, None
    target = None if target is None else _one(checkpoint, target, "target")
    written: Sequence[int] = []
    if isinstance(text, tuple) and len(text) == 2 and spec.decoder is None and isinstance(text[0], str):
        frames = Frames(checkpoint)
        first, second = frames.tokenizer.encode_batch(
            [arguments.string(_one(checkpoint, each)) for each in text], False
        )
        prompt, segments = frames.pair.wrap(first, second), frames.pair.segments(len(first), len(second))
    elif target is not None and spec.architecture != "encoder-decoder":
        prompt, written = map(list, encode_both(checkpoint, target, _one(checkpoint, text)))
    else:
        text = _one(checkpoint, text)
        prompt = tokenizer_of(checkpoint).encode(text) if isinstance(text, str) else text
        written = tokenizer_of(checkpoint).encode_target(target) if isinstance(target, str) else target or []
    _refuse_long(len(prompt), spec.context, "The text has")
    prompt = checked_tokens(prompt, vocabulary(spec, spec.encoder or spec.decoder), spec.context, "text").tolist()
    if target is not None:
        _refuse_long(len(written), spec.context, "The target has")
        written = checked_tokens(written, vocabulary(spec, spec.decoder), spec.context, "target")
    return prompt, segments, list(written)


def _one(checkpoint: Checkpoint, value: object, name: str = "text") -> arguments.Text:
    items, single = arguments.strings_or_ids(value)
    if not single:
        raise InputError(f"attention takes one {name}, not a list of {len(items)}. Call it for each.")
    (text,), sample = items, _CHARACTERS_PER_TOKEN * MOST_TOKENS
    if isinstance(text, str) and len(text) > sample:  # its start is proof enough, and far quicker to count
        count = len(tokenizer_of(checkpoint).encode(text[:sample]))
        _refuse_long(count, checkpoint.spec.context, f"The {name}'s first {sample:,} characters are already")
    return text


def _refuse_long(count: int, context: int, opening: str) -> None:
    if count > min(context, MOST_TOKENS):
        limit = f"this model reads at most {context:,}" if context < MOST_TOKENS else f"the limit is {MOST_TOKENS:,}"
        raise InputError(f"{opening} {count:,} tokens, and {limit}. Shorten it.")


def _generated(engine: Engine, prompt: list[int], adapter: Adapter | None, options: dict[str, Any]) -> list[int]:
    if arguments.count("n", options.get("n", 1)) != 1:
        raise InputError("attention follows one generation. Leave n out.")
    if "max_tokens" in options:
        before = 0 if engine.spec.architecture == "encoder-decoder" else len(prompt)
        total = before + arguments.count("max_tokens", options["max_tokens"])
        _refuse_long(total, engine.spec.context, "With max_tokens there would be")
    try:
        return generate(engine, [prompt], adapter=adapter, **options)[0].token_ids
    except Error as error:
        error.index = None
        raise


def _spelt(checkpoint: Checkpoint, ids: list[int]) -> Tokens:
    """A character that is spread over several tokens is shown on the last."""
    if checkpoint.tokenizer is None:
        return Tokens(ids, [str(token) for token in ids], [f" {token}" for token in ids])
    speller, backend = Speller(checkpoint.tokenizer), checkpoint.tokenizer.backend
    names = [backend.id_to_token(token) or f"<{token}>" for token in ids]
    texts, first, lead = [], 0, speller.lead(continues=True)
    for stop, (token, name) in enumerate(zip(ids, names, strict=True), 1):
        text = name if token in speller.special else speller.after(lead, ids[first:stop]) or name
        if text.endswith("\ufffd") and stop - first < _CHARACTER_TOKENS and stop < len(ids):
            text = "…"
        else:
            first = stop
        texts.append(text)
    return Tokens(ids, names, texts)
