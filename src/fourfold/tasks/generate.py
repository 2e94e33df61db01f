"""Continue a prompt, or respond to one."""

from collections.abc import Sequence
from typing import Any

from fourfold.engine import Engine, Generation, Stream
from fourfold.engine.options import Options, resolve
from fourfold.errors import InputError
from fourfold.families import Adapter, Checkpoint
from fourfold.tasks.abilities import require, tokenizer_of

Text = str | Sequence[int]  # words, or their token ids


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
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    encoded = iter(tokenizer_of(checkpoint).encode_batch(texts) if texts else ())
    results = [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
    if checkpoint.spec.architecture == "encoder-decoder":
        for index, (prompt, ids) in enumerate(zip(prompts, results, strict=True)):
            if isinstance(prompt, str) and len(ids) > checkpoint.input_limit:
                raise InputError(
                    f"The source has {len(ids)} tokens, but this model reads at most {checkpoint.input_limit}. "
                    "Shorten it, or use translate, summarize or answer, which read a long document in pieces.",
                    index if numbered else None,
                )
    return results
