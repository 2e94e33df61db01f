"""Text to vectors."""

import operator
import re
from itertools import takewhile

import numpy as np

from fourfold.engine import Input
from fourfold.engine.inputs import checked_tokens, vocabulary
from fourfold.errors import CheckpointError, InputError
from fourfold.tasks.arguments import Text, string
from fourfold.tasks.reader import Array, Reader, mean_by_tokens
from fourfold.tasks.windows import consecutive, room_beside

_BLOCK = 1024  # vectors normalised at once
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


def embed(reader: Reader, texts: list[Text], prompt: str | None = None) -> Array:
    pipeline = reader.checkpoint.pipeline
    words = [text for text in texts if isinstance(text, str)]
    if prompt is not None and string(prompt, "The prompt") and len(words) < len(texts):
        raise InputError("A prompt cannot be put before token ids. Give text, or include the prompt in the ids.")
    prompt = _choose_prompt(reader, prompt) if words else ""
    words = [prompt + text for text in words]
    prompt_ids = next(reader.encode([prompt])) if prompt else []
    skip = _unpooled(reader, prompt_ids) if prompt and not pipeline.include_prompt else 0
    encoded = reader.encode(words)
    spec = reader.checkpoint.spec
    known_ids = vocabulary(spec, getattr(spec, reader.head.stack))

    def prepare(text: Text) -> tuple[list[Input], list[range]]:
        if not isinstance(text, str):
            checked = checked_tokens(text, known_ids, len(text))  # here, an error can name the item and the position
            if len(checked) <= reader.limit:
                return [reader.pooled(checked)], []  # type: ignore[arg-type]
            return _windows(reader, *_unframed(reader, text), 0)
        frame, ids = reader.frames.single, next(encoded)
        if len(ids) + frame.size <= reader.limit:
            return [reader.pooled(frame.wrap(ids), skip=skip)], []
        # Every window repeats the prompt, except a last token of it that has merged with the text's first.
        shared = sum(takewhile(bool, map(operator.eq, prompt_ids, ids)))
        room_beside("The prompt", shared, len(ids) - shared, reader.limit - frame.size)
        return _windows(reader, frame.before + ids[:shared], ids[shared:], frame.after, skip)

    vectors = np.empty((len(texts), reader.width), np.float32)
    for index, (outputs, windows) in enumerate(reader.run(texts, prepare)):
        vectors[index] = outputs[0] if len(outputs) == 1 else mean_by_tokens(np.concatenate(outputs), windows)
    if pipeline.normalize:
        for start in range(0, len(vectors), _BLOCK):
            block = vectors[start : start + _BLOCK]
            block /= np.sqrt(np.add.reduce(block * block, axis=1, keepdims=True, initial=1e-24))
    return vectors


def _choose_prompt(reader: Reader, prompt: str | None) -> str:
    pipeline = reader.checkpoint.pipeline
    if prompt is None:
        return pipeline.default_prompt or ""
    if prompt in pipeline.prompts:
        return pipeline.prompts[prompt]
    if _NAME.fullmatch(prompt):  # as a literal prompt, it would run into the text's first word
        raise InputError(
            f"This checkpoint has no prompt named {prompt!r} (it names {', '.join(pipeline.prompts) or 'none'}). "
            f"To give the prompt itself, include what parts it from the text, as in '{prompt}: '."
        )
    return prompt


def _unpooled(reader: Reader, prompt_ids: list[int]) -> int:
    """How many leading tokens sentence-transformers leaves out of the pooling, under `include_prompt: false`."""
    if "weighted_mean" in reader.head.pooling:
        raise CheckpointError("Weighted mean pooling that leaves out the prompt is not supported. Use prompt=''.")
    frame = reader.frames.single
    return len(frame.before) + len(prompt_ids) + max(0, len(frame.after) - 1)


def _unframed(reader: Reader, ids: list[int]) -> tuple[list[int], list[int], list[int]]:
    """Token ids as (before, text, after), so that each window can have the special tokens that the whole has."""
    if len(ids) > reader.limit and reader.checkpoint.tokenizer:
        frame = reader.frames.single
        start, stop = len(frame.before), len(ids) - len(frame.after)
        if ids[:start] == frame.before and ids[stop:] == frame.after:
            return frame.before, ids[start:stop], frame.after
    return [], ids, []


def _windows(
    reader: Reader, before: list[int], ids: list[int], after: list[int], skip: int
) -> tuple[list[Input], list[range]]:
    windows = consecutive(len(ids), reader.limit - len(before) - len(after))[: 1 if reader.truncate else None]
    # Past the first window, only what stands before the text is the prompt's.
    skips = [skip] + [min(skip, len(before))] * (len(windows) - 1)
    pieces = [before + ids[window.start : window.stop] + after for window in windows]
    return [reader.pooled(piece, skip=skipped) for piece, skipped in zip(pieces, skips, strict=True)], windows
