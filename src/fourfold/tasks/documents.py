"""Tasks that write one text from another of any length: the prompts, the pieces, and joining what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fourfold.engine import Engine, Generation
from fourfold.engine.options import Options
from fourfold.errors import Error, InputError
from fourfold.families import Adapter
from fourfold.tasks.abilities import tokenizer_of
from fourfold.tasks.chat import chat_text
from fourfold.tasks.pieces import has_several_sentences, split

_SEAM_TOKENS = 2  # a text can gain tokens where it meets the instruction
_FEWEST_TOKENS = 8


@dataclass(frozen=True)
class Instruction:
    """The words that go before a text: straight to an encoder-decoder, or to a decoder as the user's turn."""

    engine: Engine
    prefix: str
    limit: int  # the most tokens in a prompt

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        checkpoint = self.engine.checkpoint
        if checkpoint.spec.architecture == "encoder-decoder":
            return tokenizer_of(checkpoint).encode_batch([self.prefix + text for text in texts])
        turns = [chat_text(checkpoint, [{"role": "user", "content": self.prefix + text}]) for text in texts]
        return tokenizer_of(checkpoint).encode_batch(turns, special_tokens=False)

    def pieces(self, texts: Sequence[str], by_sentence: bool = False) -> list[list[tuple[str, list[int]]]]:
        """Each text's pieces, with their prompts. A blank piece has an empty prompt."""
        results = []
        for text, prompt in zip(texts, self.prompts(texts), strict=True):
            if len(prompt) <= self.limit and not (by_sentence and has_several_sentences(text)):
                pieces, prompts = [text], [prompt]
            else:
                pieces = split(text, self._measure, self._room(), by_sentence)
                prompts = self.prompts([piece.strip() for piece in pieces])
            results.append([(piece, ids if piece.strip() else []) for piece, ids in zip(pieces, prompts, strict=True)])
        return results

    def _measure(self, texts: list[str]) -> list[int]:
        stripped = [text.strip() for text in texts]
        return list(map(len, tokenizer_of(self.engine.checkpoint).encode_batch(stripped, special_tokens=False)))

    def _room(self) -> int:
        used = len(self.prompts([""])[0]) + _SEAM_TOKENS
        if self.limit - used < _FEWEST_TOKENS:
            raise InputError(
                f"The question or instruction takes {used} of the {self.limit} tokens that this model reads at once, "
                "which leaves no room for the text. Shorten it, or lower max_tokens."
            )
        return self.limit - used


def input_limit(engine: Engine, options: Options) -> int:
    """The most tokens in a prompt. A decoder's shares its context with the reply."""
    spec = engine.spec
    if spec.architecture == "encoder-decoder":
        return min(engine.checkpoint.input_limit, spec.context)
    return spec.context - min(options.max_tokens or options.fallback_tokens, spec.context // 2)


def generate_pieces(
    engine: Engine, prompts: list[list[list[int]]], options: Options, adapter: Adapter | None
) -> list[list[list[Generation]]]:
    """The `n` outputs for each piece of each document, from one batch. An empty prompt gives an empty output."""
    owners = [index for index, document in enumerate(prompts) for prompt in document if prompt]
    try:
        outputs = iter(engine.generate([ids for each in prompts for ids in each if ids], options, adapter, reply=True))
    except Error as error:
        error.index = None if error.index is None else owners[error.index]
        raise
    logprobs = options.logprobs is not None
    return [
        [
            next(outputs) if ids else [Generation("", [], "stop", 0, 0, [] if logprobs else None)] * options.n
            for ids in document
        ]
        for document in prompts
    ]


def rewrite(
    instruction: Instruction, texts: Sequence[str], options: Options, adapter: Adapter | None, by_sentence: bool = False
) -> list[list[Generation]]:
    """Each text's `n` outputs. Those of a long text's pieces are joined by the white space that parted the pieces."""
    needs_whole = options.n > 1 or options.stop or options.json_schema is not None
    documents = instruction.pieces(texts, by_sentence and not needs_whole and not options.min_tokens)
    for index, pieces in enumerate(documents):
        if len(pieces) > 1 and needs_whole:
            raise InputError(
                f"The text is over {instruction.limit} tokens, so it is read in {len(pieces)} pieces, and n, stop and "
                "json_schema cannot span pieces. Leave them out, or give shorter texts.",
                index,
            )
    prompts = [[prompt for _, prompt in pieces] for pieces in documents]
    outputs = generate_pieces(instruction.engine, prompts, options, adapter)
    return [
        parts[0] if len(parts) == 1 else [_join([piece for piece, _ in pieces], [only for (only,) in parts])]
        for pieces, parts in zip(documents, outputs, strict=True)
    ]


def cut(engine: Engine, result: Generation, max_tokens: int | None) -> Generation:
    """Hold the joined output of several pieces to the caller's limit, and say so."""
    if max_tokens is None or len(result.token_ids) <= max_tokens:
        return result
    tokens, logprobs = result.token_ids[:max_tokens], result.logprobs and result.logprobs[:max_tokens]
    # The pieces were joined as text, so the cut is found by counting what is not white space.
    letters = len("".join(tokenizer_of(engine.checkpoint).decode(tokens).rstrip("\ufffd").split()))
    places = [place for place, letter in enumerate(result.text, 1) if not letter.isspace()][:letters]
    text = result.text[: places[-1] if places else 0]
    return replace(result, text=text, token_ids=tokens, finish_reason="length", logprobs=logprobs)


def _join(pieces: list[str], parts: list[Generation]) -> Generation:
    gaps = [piece[len(piece.rstrip()) :] or " " for piece in pieces]
    return Generation(
        "".join(part.text.strip() + gap for part, gap in zip(parts, gaps, strict=True)).strip(),
        [token for part in parts for token in part.token_ids],
        "length" if any(part.finish_reason == "length" for part in parts) else "stop",
        sum(part.prompt_tokens for part in parts),
        sum(part.cached_tokens for part in parts),
        None if parts[0].logprobs is None else [entry for part in parts for entry in part.logprobs or ()],
    )
