"""Which objective a model can learn, and which form of it the data's columns call for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fourfold.errors import InputError, TaskError
from fourfold.families import Checkpoint
from fourfold.spec import Architecture, HeadName
from fourfold.storage import log
from fourfold.tasks.abilities import tokenizer_of
from fourfold.tasks.windows import Frames
from fourfold.training.examples import Dataset
from fourfold.training.objectives import answers, labelling, text
from fourfold.training.objectives.labels import Labels
from fourfold.training.objectives.preparer import Preparer
from fourfold.training.options import Options
from fourfold.training.records import Table

HEADS: dict[str, HeadName] = {"classify": "classes", "tag": "tags"}  # the other objectives predict tokens

_FOR_TOKENS: dict[Architecture, str] = {
    "encoder": "mlm",
    "decoder": "next-token",
    "encoder-decoder": "seq2seq",
    "causal-encoder-decoder": "next-token",
}

Builder = Callable[[Table, Preparer], Dataset]


def objective_for(asked: str, architecture: Architecture, teacher: Checkpoint | None) -> str:
    """Under distill, a student learns what its teacher was trained for."""
    natural = _FOR_TOKENS[architecture]
    if teacher is None:
        if asked not in (natural, *HEADS):
            able = " or ".join(each for each, objective in _FOR_TOKENS.items() if objective == asked)
            raise TaskError(
                f"The {architecture} architecture cannot learn {asked}. Use {natural}, or train the {able}."
            )
        return asked
    objective = next((name for name, head in HEADS.items() if head in teacher.spec.heads), natural)
    theirs = teacher.spec.architecture
    same_inputs = objective in HEADS and "encoder-decoder" not in (architecture, theirs)
    if _FOR_TOKENS[theirs] != natural and not same_inputs:
        raise TaskError(
            f"The teacher's architecture is {theirs}, and the student's is {architecture}. Make them alike."
        )
    if objective == natural and "tokens" not in teacher.spec.heads:
        raise TaskError(f"{teacher.source} predicts no tokens, classes or tags, so it has nothing to teach.")
    return objective


def builder_for(objective: str, table: Table, options: Options, labels: Labels | None) -> Builder:
    if objective in HEADS:
        return partial(labelling.classes if objective == "classify" else labelling.tags, labels=labels)
    if objective == "seq2seq" and not options.span_corruption and (table.has_targets or len(table.columns) > 1):
        table.require_targets("the target", ", or pass --span-corruption to pretrain on the text alone")
        return answers.pairs
    if objective == "next-token" and (table.has_chats or table.has_targets):
        return answers.answers
    if objective == "next-token" and table.has_prompts and not options.column:
        table.require_targets("the answer", ", or name the column of plain text with --column")
    for name in ("pair_column", "target_column", "prefix"):
        if getattr(options, name):
            raise InputError(f"{name} has no use when a model learns from text alone. Leave it out.")
    return {"mlm": text.masked_tokens, "next-token": text.next_tokens, "seq2seq": text.corrupted_spans}[objective]


def fit_to_teacher(preparer: Preparer, teacher: Checkpoint) -> None:
    """Both read the same ids. Only added tokens at the end of one's vocabulary may be missing from the other's."""
    theirs, ours = (tokenizer_of(each).backend.get_vocab() for each in (teacher, preparer.checkpoint))
    if not (theirs.items() <= ours.items() or ours.items() <= theirs.items()):
        raise TaskError(
            f"{teacher.source} and its student have different tokenizers. Choose a student with the teacher's, or "
            "make a new one with --architecture, which borrows it."
        )
    stacks = preparer.checkpoint.spec.stacks.values()
    if (frame := Frames(teacher).pair).segment_ids and not any(s.embedding and s.embedding.segments for s in stacks):
        preparer.frames.pair = frame  # the teacher needs its segments, and this student takes no notice of them


def with_chat_template(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    tokenizer = tokenizer_of(checkpoint)
    if tokenizer.chat_template:
        return checkpoint
    if options.lora:
        raise TaskError(
            f"{checkpoint.source} has no chat template, and an adapter cannot bring one. Start from an "
            "instruction-tuned model, or train without lora."
        )
    log.info("The model has no chat template, so it is given a plain one.")
    return replace(checkpoint, tokenizer=replace(tokenizer, chat_template=answers.CHAT_TEMPLATE))
