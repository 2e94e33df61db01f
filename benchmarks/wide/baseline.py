"""A job in transformers, in float32. Reading stops at the model's raw output, so its time is if anything too short."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from benchmarks.wide.interfaces import Run, conversation
from benchmarks.wide.jobs import QUESTION, Job

BATCH = 16
_HEADS = {
    "embed": "",
    "classify": "ForSequenceClassification",
    "rerank": "ForSequenceClassification",
    "fill": "ForMaskedLM",
    "tag": "ForTokenClassification",
    "answer": "ForQuestionAnswering",
    "score": "ForCausalLM",
}
_OVERLAP = {"rerank": 128, "tag": 128, "answer": 128, "score": 512}  # tokens, as in fourfold's windows
_PREFIXES = {"translate": "translate English to German: "}
_NAMES = {"min_tokens": "min_new_tokens", "max_tokens": "max_new_tokens", "beams": "num_beams"}


@contextmanager
def in_transformers(job: Job, source: str, threads: int, limit: int) -> Iterator[Run]:
    """`limit` is the most tokens in a window."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    has_source = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    head = _HEADS.get(job.task, "ForSeq2SeqLM" if has_source else "ForCausalLM")
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(source, dtype=torch.float32)
    side = "right" if job.task in _HEADS or has_source else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def batches(sequences: list[list[int]]) -> Iterator[Any]:
        ordered = sorted(sequences, key=len)
        for start in range(0, len(ordered), BATCH):
            yield tokenizer.pad({"input_ids": ordered[start : start + BATCH]}, return_tensors="pt")

    def read(texts: list[str]) -> None:
        sides = [texts]
        if labels := job.options.get("labels"):
            sides = [texts * len(labels), [f"This example is {label}." for label in labels for _ in texts]]
        elif job.task in ("rerank", "answer"):
            sides = [[QUESTION] * len(texts), texts]
        cut = {"truncation": "only_second" if sides[1:] else True, "stride": _OVERLAP.get(job.task, 0)}
        for batch in batches(tokenizer(*sides, max_length=limit, return_overflowing_tokens=True, **cut).input_ids):
            output = model(**batch)
            if job.task == "score":
                output.logits.logsumexp(-1)

    def write(texts: list[str]) -> None:
        if job.task == "chat":
            texts = tokenizer.apply_chat_template(
                [*map(conversation, texts)], add_generation_prompt=True, tokenize=False
            )
        settings = {_NAMES.get(name, name): value for name, value in job.options.items()}
        settings = {name: value for name, value in settings.items() if name not in ("source", "target", "seed")}
        for batch in batches(tokenizer([_PREFIXES.get(job.task, "") + text for text in texts]).input_ids):
            tokenizer.batch_decode(model.generate(**batch, **settings, do_sample="temperature" in settings))

    with torch.inference_mode():
        yield read if job.task in _HEADS else write
