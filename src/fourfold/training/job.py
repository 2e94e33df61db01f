"""From what the user gave to a job with nothing left open: the model, the examples and every setting."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fourfold.engine.inputs import vocabulary
from fourfold.errors import CheckpointError, InputError, TaskError
from fourfold.families import Checkpoint, open_checkpoint
from fourfold.spec import Architecture, HeadName
from fourfold.storage import log
from fourfold.tasks.abilities import tokenizer_of
from fourfold.tasks.windows import Frames
from fourfold.training import scratch
from fourfold.training.examples import Dataset, Ids
from fourfold.training.objectives import answers, labelling, text
from fourfold.training.objectives.encoder import WINDOW, Encoder
from fourfold.training.objectives.labels import Labels, find_labels, labels_of
from fourfold.training.options import Options
from fourfold.training.records import Data, Table, read_table
from fourfold.training.student import Student

_NATURAL = {"encoder": "mlm", "causal": "next-token", "encoder-decoder": "seq2seq"}
_HEADS: dict[str, HeadName] = {"classify": "classes", "tag": "tags"}
_NEW_CONTEXT = 1024  # for a new model whose examples are not cut to a length
_STEP_TOKENS = 2048
_VALIDATIONS = 10
# The other options act through the examples or the schedule, or change only how a run is carried out.
_DECIDING = (
    *("objective", "architecture", "size", "width", "layers", "lora", "temperature"),
    *("warmup", "weight_decay", "clip", "dropout", "seed", "precision"),
)


@dataclass(frozen=True)
class Job:
    options: Options
    student: Student
    teacher: Checkpoint | None
    labels: Labels | None
    training: Dataset
    validation: Dataset
    batch_size: int
    steps: int
    learning_rate: float
    validate_every: int

    def vocabulary(self) -> Ids:
        """Every token id in the examples."""
        examples = self.training.examples + self.validation.examples
        return np.unique(np.concatenate([part for e in examples for part in (e.tokens, e.source) if part is not None]))

    def identity(self) -> dict[str, Any]:
        """What decides the result. Models and data count by their content, wherever they lie."""
        settings = {name: getattr(self.options, name) for name in _DECIDING}
        settings |= {name: getattr(self, name) for name in ("batch_size", "steps", "learning_rate")}
        models = {"source": self.options.source and self.student.checkpoint, "teacher": self.teacher}
        settings |= {name: list(model.weight_digests.values()) for name, model in models.items() if model}
        settings |= {"data": self.training.digest(), "validation": self.validation.digest()}
        settings["labels"] = self.labels and self.labels.names
        return {name: value for name, value in settings.items() if value is not None}


def prepare(data: Data, validation: Data | bool | None, options: Options, workspace: Path) -> Job:
    """`workspace` is where a new model is made, and must last as long as the job."""
    given = open_checkpoint(_name(options.source)) if options.source else None
    teacher = open_checkpoint(_name(options.teacher)) if options.teacher else None
    architecture = given.spec.architecture if given else options.architecture
    assert architecture
    objective = _objective(options, architecture, teacher)
    table = read_table(data, objective, options)
    held = (
        None
        if validation is None or isinstance(validation, bool)
        else read_table(validation, objective, options, "validation")
    )
    chats = objective == "next-token" and isinstance(table.records[0].input, list)
    if given is None:
        running_text = objective not in _HEADS and not table.has_targets and not chats
        context = options.max_length or (WINDOW if running_text else _NEW_CONTEXT)
        lender = open_checkpoint(_name(options.tokenizer)) if options.tokenizer else teacher
        given = scratch.create(workspace, options, context, table.texts(), lender)
    checkpoint = _with_chat_template(given, options) if chats else given

    head, labels = _HEADS.get(objective, "tokens"), None
    if head != "tokens" and teacher:
        labels = labels_of(teacher)
    elif head != "tokens":
        table.require_targets("the labels")
        labels = find_labels(table, head, options.labels, checkpoint)
    student = Student(checkpoint, head, labels)
    limits = (each.spec.context if head == "tokens" else each.input_limit for each in (checkpoint, teacher) if each)
    encoder = Encoder(checkpoint, options, min(limits))
    if teacher:
        _check_teacher(teacher, encoder)
    build = _builder(objective, table, chats, options, None if teacher else labels)
    training = build(table, encoder)
    if held:
        if table.has_targets and not teacher:
            held.require_targets("the targets")
        if (held.has_pairs, held.has_targets) != (table.has_pairs, table.has_targets) and not teacher:
            raise InputError(f"The validation data has the columns {held.columns}, but the data has {table.columns}.")
        training, checked = training, build(held, encoder)
    else:
        training, checked = (training, Dataset()) if validation is False else training.split()
    if encoder.truncated:
        log.warning("Cut %s texts to %s tokens.", f"{encoder.truncated:,}", f"{encoder.limit:,}")
    if not training:
        raise InputError("No example has anything left to learn from. Give more text, or raise --max-length.")
    if checked and not held:
        log.info("Holding out %s examples for validation.", f"{len(checked):,}")
    job = _scheduled(options, student, teacher, labels, training, checked)
    for each in filter(None, (checkpoint, teacher)):
        rows = min(vocabulary(each.spec, stack) for stack in each.spec.stacks.values())
        if (highest := job.vocabulary()[-1]) >= rows:
            raise CheckpointError(f"The data has token {highest}, but {each.source} has {rows}. Use its own tokenizer.")
    return job


def _name(source: Any) -> str | Path:
    return Path(source) if isinstance(source, os.PathLike) else source


def _objective(options: Options, architecture: Architecture, teacher: Checkpoint | None) -> str:
    """A student learns what its teacher was trained for."""
    natural = _NATURAL[scratch.kind(architecture)]
    if teacher is None:
        if options.objective not in (natural, *_HEADS):
            able = {"mlm": "an encoder", "next-token": "a decoder", "seq2seq": "an encoder-decoder"}[options.objective]
            raise TaskError(
                f"The {architecture} architecture cannot learn {options.objective}. Use {natural}, or train {able}."
            )
        return options.objective
    objective = next((name for name, head in _HEADS.items() if head in teacher.spec.heads), natural)
    theirs = teacher.spec.architecture
    both_read_once = objective in _HEADS and "encoder-decoder" not in (architecture, theirs)
    if scratch.kind(theirs) != scratch.kind(architecture) and not both_read_once:
        raise TaskError(
            f"The teacher's architecture is {theirs}, and the student's is {architecture}. Make them alike."
        )
    if objective == natural and "tokens" not in teacher.spec.heads:
        raise TaskError(f"{teacher.source} predicts no tokens, classes or tags, so it has nothing to teach.")
    return objective


def _check_teacher(teacher: Checkpoint, encoder: Encoder) -> None:
    """Both read the same ids. Only special tokens at the end of one's vocabulary may be missing from the other's."""
    theirs, ours = (tokenizer_of(each).backend.get_vocab() for each in (teacher, encoder.checkpoint))
    if not (theirs.items() <= ours.items() or ours.items() <= theirs.items()):
        raise TaskError(
            f"{teacher.source} and its student have different tokenizers. Choose a student with the teacher's, or "
            "make a new one with --architecture, which borrows it."
        )
    if (frame := Frames(teacher).pair).segment_ids and not any(
        s.embedding and s.embedding.segments for s in encoder.checkpoint.spec.stacks.values()
    ):
        encoder.frames.pair = frame  # the teacher needs its segments, and this student takes no notice of them


def _with_chat_template(checkpoint: Checkpoint, options: Options) -> Checkpoint:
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


def _builder(
    objective: str, table: Table, chats: bool, options: Options, labels: Labels | None
) -> Callable[[Table, Encoder], Dataset]:
    if objective in _HEADS:
        return partial(labelling.classes if objective == "classify" else labelling.tags, labels=labels)
    if objective == "mlm":
        return text.masked_tokens
    if objective == "seq2seq":
        if options.span_corruption or len(table.columns) == 1:
            return text.corrupted_spans
        table.require_targets("the target", ", or pass --span-corruption to pretrain on the text alone")
        return answers.pairs
    if table.expects_answers and not options.column:
        table.require_targets("the answer", ", or name the column of plain text with --column")
    return answers.answers if chats or table.has_targets else text.next_tokens


def _scheduled(
    options: Options,
    student: Student,
    teacher: Checkpoint | None,
    labels: Labels | None,
    training: Dataset,
    validation: Dataset,
) -> Job:
    """Fill in the defaults."""
    new, length = options.source is None, training.tokens / len(training)
    batch_size = options.batch_size or min(max(4, round(_STEP_TOKENS / length)), 128 if new else 32, len(training))
    steps = options.steps or math.ceil((options.epochs or (5 if new else 3)) * len(training) / batch_size)
    if new:  # wider layers add up more changes; BART's norms follow its sums, and bear less
        rate = (0.25 if student.checkpoint.family == "bart" else 0.4) / max(student.spec.width, 128)
    else:  # T5's weights are large, and need large steps
        rate = 3e-4 if options.lora or "t5" in student.checkpoint.family else 5e-5
    # A forward pass costs a third of a training one. Validating this often adds at most a tenth.
    every = max(math.ceil(steps / _VALIDATIONS), math.ceil(validation.tokens * 10 / 3 / (length * batch_size)))
    settled = batch_size, steps, options.learning_rate or rate, options.validate_every or every
    return Job(options, student, teacher, labels, training, validation, *settled)
