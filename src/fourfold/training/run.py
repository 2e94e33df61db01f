"""`train`: one call from data to a model that `load` opens."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from fourfold.errors import InputError, TrainingError
from fourfold.storage import log
from fourfold.tasks.arguments import describe
from fourfold.training.folder import Found, RunFolder, read_record
from fourfold.training.history import History, Progress, Trained
from fourfold.training.job import Job, prepare
from fourfold.training.loop import Loop
from fourfold.training.options import Folder, checked
from fourfold.training.records import Data
from fourfold.training.world import World, joined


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
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise InputError(f"The output must be a folder's name, not {describe(out)}.")
    path = Path(out).expanduser()
    for name in ("source", "teacher", "tokenizer"):
        model = getattr(settings, name)
        if isinstance(model, str | os.PathLike) and Path(model).expanduser().resolve() == path.resolve():
            raise InputError(f"{out} is the {name}, which the run needs until it ends. Choose another folder.")
    with ExitStack() as stack:
        world = stack.enter_context(joined(settings.device, settings.threads))
        if not world.leads:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        world.seed(settings.seed)
        workspace = stack.enter_context(tempfile.TemporaryDirectory(prefix="fourfold-"))
        job = prepare(data, validation, settings, Path(workspace))
        folder = RunFolder(path, job.identity())
        found = Found(world.lead(lambda: folder.claim(stack, settings.overwrite)))
        if found == Found.FINISHED:
            log.info("%s already holds the result of this run.", out)
            history = read_record(path)[2]
        else:
            history = _run(job, world, folder, found == Found.UNFINISHED, on_step)
    base = os.fspath(settings.source) if settings.source and settings.lora and job.student.takes_adapter else None
    return Trained(path, base, tuple(history.losses), tuple(history.validations), history.tokens, history.seconds)


def _run(
    job: Job, world: World, folder: RunFolder, resumes: bool, on_step: Callable[[Progress], object] | None
) -> History:
    loop = None
    try:
        try:
            loop = Loop(job, world, folder)
            if resumes:
                loop.resume()
            return loop.run(on_step)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise TrainingError(
                f"There is not enough memory on {world.device}. Lower pass_tokens, which splits a step into smaller "
                "passes, or max_length; or train with lora."
            ) from error
    except (TrainingError, KeyboardInterrupt) as stop:
        if loop and loop.saved_step:
            stop.add_note(
                f"The checkpoint of step {loop.saved_step:,} in {folder.path} is intact, and can be loaded or resumed."
            )
        raise
