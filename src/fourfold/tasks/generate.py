"""Continue a prompt, or respond to one."""

from collections.abc import Sequence
from typing import Any

from fourfold.engine import Engine, Generation, Stream
from fourfold.engine.options import Options, resolve
from fourfold.errors import InputError
from fourfold.families import Adapter, Checkpoint
from fourfold.tasks.abilities import require, tokenizer_of

Text = str | Sequence[int]  # words, or their token ids

_SAMPLE_CHARACTERS = 32  # for each token allowed: several times what ordinary text spends on one
_FIX = "Shorten it, or use translate, summarize or answer, which read a long document in pieces."


def generate(engine: Engine, prompts: Sequence[Text], *, adapter: Adapter | None = None, **given: Any) -> list[Any]:
    """A Generation for each prompt, or a list of them for each when `n` is above 1."""
    require(engine.checkpoint, "generate")
    options = resolve(engine.checkpoint, given)
    return shaped(engine.generate(encode_prompts(engine.checkpoint, prompts), options, adapter), options)


def stream(engine: Engine, prompt: Text, *, adapter: Adapter | None = None, **given: Any) -> Stream:
    require(engine.checkpoint, "stream")
    tokenizer_of(engine.checkpoint)
    options = resolve(engine.checkpoint, given)
    return engine.stream(encode_prompts(engine.checkpoint, [prompt], numbered=False)[0], options, adapter)


def shaped(results: list[list[Generation]], options: Options) -> list[Any]:
    return results if options.n > 1 else [only for (only,) in results]


def encode_prompts(checkpoint: Checkpoint, prompts: Sequence[Text], numbered: bool = True) -> list[Sequence[int]]:
    """Texts become ids, special tokens included. Ids stay as they are."""
    has_source = checkpoint.spec.architecture == "encoder-decoder"
    limit = checkpoint.input_limit if has_source else checkpoint.spec.context
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str):
            refuse_huge(checkpoint, prompt, limit, index if numbered else None)
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    encoded = iter(tokenizer_of(checkpoint).encode_batch(texts) if texts else ())
    results = [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
    if has_source:
        for index, (prompt, ids) in enumerate(zip(prompts, results, strict=True)):
            if isinstance(prompt, str) and len(ids) > limit:
                raise InputError(
                    f"The source has {len(ids)} tokens, but this model reads at most {limit}. {_FIX}",
                    index if numbered else None,
                )
    return results


def refuse_huge(checkpoint: Checkpoint, text: str, limit: int, index: int | None = None) -> None:
    """Tokenising all of a text that is many times too long would take seconds, and its start is proof enough."""
    sample = _SAMPLE_CHARACTERS * limit
    if len(text) > sample and (count := len(tokenizer_of(checkpoint).encode(text[:sample]))) > 2 * limit:
        raise InputError(
            f"The prompt has {len(text)} characters, and its first {sample} are already {count} tokens, "
            f"but this model reads at most {limit}. {_FIX}",
            index,
        )
