"""The likeliest tokens in place of a mask."""

from fourfold.engine import Input
from fourfold.errors import InputError, TaskError
from fourfold.tasks.findings import Label
from fourfold.tasks.reader import Reader, best, softmax


def fill(reader: Reader, texts: list[str], top_k: int) -> list[list[Label]]:
    tokenizer, frame = reader.frames.tokenizer, reader.frames.single
    mask = tokenizer.special_tokens.get("mask_token")
    if mask is None or (mask_id := tokenizer.backend.token_to_id(mask)) is None:
        raise TaskError(
            f"The tokenizer of this {reader.checkpoint.spec.architecture} has no mask token. "
            "Use a masked language model, such as google-bert/bert-base-uncased."
        )
    room = reader.limit - frame.size

    def prepare(ids: list[int]) -> tuple[list[Input], None]:
        if (masks := ids.count(mask_id)) != 1:
            raise InputError(f"The text has {masks} mask tokens. Write {mask} once, where the token is missing.")
        position = ids.index(mask_id)
        start = max(0, min(position - room // 2, len(ids) - room))  # a long text's window is centred on the mask
        row = len(frame.before) + position - start
        return [reader.input(frame.wrap(ids[start : start + room]), range(row, row + 1))], None

    results = []
    for (logits,), _ in reader.run(reader.encode(texts), prepare):
        scores = softmax(logits[0])
        tokens = best(scores, top_k).tolist()
        results.append(
            [Label(tokenizer.backend.decode([t], skip_special_tokens=False), scores.item(t)) for t in tokens]
        )
    return results
