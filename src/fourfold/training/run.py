"""`train`: one call from data to a model that `load` opens."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fourfold.errors import InputError, TrainingError
from fourfold.storage import log
from fourfold.tasks.arguments import describe
from fourfold.training import checks
from fourfold.training.folder import Found, RunFolder, read_record
from fourfold.training.history import History, Progress, Trained
from fourfold.training.job import prepare
from fourfold.training.loop import Loop
from fourfold.training.memory import allocating
from fourfold.training.options import Folder, checked
from fourfold.training.records import Data
from fourfold.training.world import joined

_LESS_MEMORY = "Lower pass_tokens, which splits a step into smaller passes, or max_length; or train with lora."


def train(
    out: Folder,
    *,
    data: Data,
    objective: str,
    validation: Data | bool | None = None,
    on_step: Callable[[Progress], object] | None = None,
    **options: Any,
) -> Trained:
    """Fine-tune a checkpoint, or train a new model, and save it in the folder `out`. The same call resumes it.

    Args:
        data: A file, a list of files, or a list of dicts that are the rows.
        objective: "mlm", "next-token", "seq2seq", "classify", "tag" or "distill".
        validation: Data of the same kind, or False for none. By default a twentieth of `data` is held out.
        on_step: Called after each step with the `Progress`.
        options: `source`, the model to start from, or `architecture` for a new one; `lora`, a rank; `teacher`;
            `epochs` or `steps`, `batch_size`, `learning_rate`, and the other fields of `Options`.
    """
    settings = checked({"objective": objective, **options})
    path = checks.path("The output", out)
    if on_step is not None and not callable(on_step):
        raise InputError(f"on_step must be a function that takes the progress, not {describe(on_step)}.")
    for name in ("source", "teacher", "tokenizer"):
        if (model := getattr(settings, name)) and os.path.realpath(checks.path(name, model)) == os.path.realpath(path):
            raise InputError(f"{out} is the {name}, which the run needs until it ends. Choose another folder.")
    with ExitStack() as stack:
        world, folder = stack.enter_context(joined(settings.device, settings.threads)), RunFolder(path)
        if not world.leads:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        world.lead(lambda: folder.open(stack, settings.overwrite))
        world.seed(settings.seed)
        # A new model's first weights lie here only until they are read, so that a killed run does not leave them.
        with allocating(_LESS_MEMORY), tempfile.TemporaryDirectory(prefix="fourfold-") as workspace:
            job = prepare(data, validation, settings, Path(workspace))
            found = Found(world.lead(lambda: folder.find(job.identity(), settings.overwrite)))
            loop = None if found == Found.FINISHED else Loop(job, world, folder)
        if loop:
            history = _run(loop, found == Found.UNFINISHED, on_step)
        else:
            log.info("%s already holds the result of this run.", out)
            history = read_record(path)[2]
    base = os.fspath(settings.source) if settings.source and settings.lora and job.student.takes_adapter else None
    return Trained(path, base, tuple(history.losses), tuple(history.validations), history.tokens, history.seconds)


def _run(loop: Loop, resumes: bool, on_step: Callable[[Progress], object] | None) -> History:
    try:
        with allocating(_LESS_MEMORY):
            if resumes:
                loop.resume()
            return loop.run(on_step)
    except (TrainingError, KeyboardInterrupt) as stop:
        if loop.saved_step:
            where = f"step {loop.saved_step:,} in {loop.folder.path}"
            stop.add_note(f"The checkpoint of {where} is intact, and can be loaded or resumed.")
        raise
