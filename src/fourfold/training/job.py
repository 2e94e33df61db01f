"""From what the user gave to a job with nothing left open: the model, the examples and every setting."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fourfold.engine.inputs import vocabulary
from fourfold.errors import CheckpointError, InputError
from fourfold.families import Checkpoint
from fourfold.storage import log
from fourfold.tasks.loading import open_source
from fourfold.training import scratch
from fourfold.training.examples import Dataset, Ids
from fourfold.training.objectives import choice
from fourfold.training.objectives.labels import Labels, find_labels, labels_of
from fourfold.training.objectives.preparer import WINDOW, Preparer
from fourfold.training.options import Options
from fourfold.training.records import Data, Table, read_table
from fourfold.training.student import Student

_NEW_CONTEXT = 1024  # for a new model whose examples are not cut to a length
_STEP_TOKENS = 2048
_VALIDATIONS = 10
# The other options act through the examples or the schedule, or change only how a run is carried out.
_DECIDING = (
    *("objective", "architecture", "config", "feed_forward", "lora", "temperature"),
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

    @property
    def is_new(self) -> bool:
        return self.options.source is None

    @cached_property
    def batch_size(self) -> int:
        filling = round(_STEP_TOKENS * len(self.training) / self.training.tokens)
        return self.options.batch_size or min(max(4, filling), 128 if self.is_new else 32, len(self.training))

    @cached_property
    def steps(self) -> int:
        epochs = self.options.epochs or (5 if self.is_new else 3)
        return self.options.steps or math.ceil(epochs * len(self.training) / self.batch_size)

    @cached_property
    def learning_rate(self) -> float:
        family = self.student.checkpoint.family
        if self.is_new:  # wider layers add up more changes; BART's norms follow its sums, and bear less
            usual = (0.25 if family == "bart" else 0.4) / max(self.student.spec.width, 128)
        else:  # T5's weights are large, and need large steps
            usual = 3e-4 if self.options.lora or "t5" in family else 5e-5
        return self.options.learning_rate or usual

    @cached_property
    def validate_every(self) -> int:
        """By default seldom enough to add at most a tenth to the time. A forward pass is a third of a step."""
        step_tokens = self.training.tokens / len(self.training) * self.batch_size
        usual = max(self.steps / _VALIDATIONS, 10 * self.validation.tokens / 3 / step_tokens)
        return self.options.validate_every or math.ceil(usual)

    @cached_property
    def vocabulary(self) -> Ids:
        """Every token id in the examples."""
        examples = self.training.examples + self.validation.examples
        return np.unique(np.concatenate([part for e in examples for part in (e.tokens, e.source) if part is not None]))

    def identity(self) -> dict[str, Any]:
        """What decides the result. Models and data count by their content, wherever they lie."""
        settings = {name: getattr(self.options, name) for name in _DECIDING}
        settings |= {name: getattr(self, name) for name in ("batch_size", "steps", "learning_rate")}
        settings |= {"data": self.training.digest(), "validation": self.validation.digest()}
        settings["labels"] = self.labels and self.labels.names
        settings["teacher"] = self.teacher and list(self.teacher.weight_digests.values())
        spec = self.student.spec
        if self.is_new:  # its random weights differ in their last bits from one processor to another
            layers = sum(len(stack.layers) for stack in spec.stacks.values())
            settings |= {"width": spec.width, "layers": layers, "vocabulary": spec.vocabulary, "context": spec.context}
        else:
            settings["source"] = list(self.student.checkpoint.weight_digests.values())
        return {name: value for name, value in settings.items() if value is not None}


def prepare(data: Data, validation: Data | bool | None, options: Options, workspace: Path) -> Job:
    """`workspace` is where a new model is made, and must last as long as the job."""
    checkpoint, teacher = _opened(options, "source"), _opened(options, "teacher")
    architecture = checkpoint.spec.architecture if checkpoint else options.architecture
    assert architecture
    objective = choice.objective_for(options.objective, architecture, teacher)
    head, table, held = choice.HEADS.get(objective, "tokens"), read_table(data, objective, options), None
    if validation is not None and not isinstance(validation, bool):
        held = read_table(validation, objective, options, "validation")
    if checkpoint is None:
        running_text = head == "tokens" and not table.has_targets and not table.has_chats
        context = options.max_length or (WINDOW if running_text else _NEW_CONTEXT)
        lender = _opened(options, "tokenizer") or teacher
        checkpoint = scratch.create(workspace, options, context, table.texts(), lender)
    if objective == "next-token" and table.has_chats:
        checkpoint = choice.with_chat_template(checkpoint, options)

    labels = None
    if head != "tokens":
        labels = labels_of(teacher) if teacher else find_labels(table, head, options.labels, checkpoint)
    student, models = Student(checkpoint, head, labels), [checkpoint, *filter(None, [teacher])]
    # T5 can take more than its tasks give it. It is trained on more only on request, and then they give it more too.
    whole = head == "tokens" and (architecture != "encoder-decoder" or options.max_length)
    preparer = Preparer(checkpoint, options, min(m.spec.context if whole else m.input_limit for m in models))
    if preparer.has_source and preparer.limit > checkpoint.input_limit:
        student.read_up_to(preparer.limit, as_adapter=bool(options.lora) and student.takes_adapter)
    if teacher:
        choice.fit_to_teacher(preparer, teacher)
    build = choice.builder_for(objective, table, options, None if teacher else labels)
    job = Job(options, student, teacher, labels, *_datasets(build, preparer, table, held, validation is not False))
    for model in models:
        rows = min(vocabulary(model.spec, stack) for stack in model.spec.stacks.values())
        if (highest := job.vocabulary[-1]) >= rows:
            raise CheckpointError(
                f"The data has token {highest}, but {model.source} has {rows}. Use its own tokenizer."
            )
    return job


def _opened(options: Options, name: str) -> Checkpoint | None:
    return None if (source := getattr(options, name)) is None else open_source(name, source)


def _datasets(
    build: choice.Builder, preparer: Preparer, table: Table, held: Table | None, validates: bool
) -> tuple[Dataset, Dataset]:
    training, validation = build(table, preparer), Dataset()
    if held:
        if preparer.options.objective != "distill" and table.has_targets:
            held.require_targets("the targets")
        if preparer.options.objective == "classify" and held.has_pairs != table.has_pairs:
            raise InputError("Only one of the data and the validation has pairs of texts. Give both the same columns.")
        if not (validation := build(held, preparer)):
            raise InputError("The validation has nothing to score. Give it more text, or leave it out.")
    elif validates:
        training, validation = training.split()
        if validation:
            log.info("Holding out %s of the examples for validation.", f"{len(validation):,}")
        else:
            log.info("There are too few examples to hold any out for validation.")
    if preparer.truncated:
        lost = f" Of those, {preparer.emptied:,} lost their whole answer and are left out." * bool(preparer.emptied)
        log.warning("Texts that were too long, and have been cut: %s.%s", f"{preparer.truncated:,}", lost)
    if not training:
        raise InputError("No example has anything to learn from. Give more text, or raise --max-length.")
    return training, validation
