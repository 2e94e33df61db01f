"""The training loop: steps, validation and checkpoints."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from fourfold.errors import CheckpointError, TrainingError
from fourfold.storage import log
from fourfold.training.disk import STATE
from fourfold.training.examples import Example, passes
from fourfold.training.folder import RunFolder, read_state
from fourfold.training.history import History, Progress, Validation
from fourfold.training.job import Job
from fourfold.training.learner import Learner, teacher_from
from fourfold.training.optimizer import AdamW, schedule
from fourfold.training.world import World

_SAVE_SECONDS = 120
_SAVING_SHARE = 0.05  # of the time, at most, where a checkpoint is slow to write
_PASS_TOKENS = {"cpu": 1024, "cuda": 16384}
_TEMPERATURE = 2.0


class Loop:
    def __init__(self, job: Job, world: World, folder: RunFolder) -> None:
        self.job, self.world, self.folder, self.options = job, world, folder, job.options
        options, student = job.options, job.student
        dtype = getattr(torch, options.precision or ("bfloat16" if world.has_bfloat16() else "float32"))
        self.learner = Learner(job, dtype, world)
        world.place(self.learner)
        self.teacher = job.teacher and teacher_from(job.teacher, student.head, dtype).to(world.device)
        self.weights = dict(self.learner.model.named_parameters())
        self.optimizer = AdamW({name: w for name, w in self.weights.items() if w.requires_grad}, options.weight_decay)
        self.history = History()
        self.saved_step = 0
        self._validation = job.validation.fixed()
        self._save_at = time.monotonic() + _SAVE_SECONDS
        count = sum(weight.numel() for weight in self.optimizer.weights.values())
        log.info(
            "Training %s parameters on %s examples: %s steps of %s at a rate of %.2g, in %s on %s.",
            *(f"{each:,}" for each in (count, len(job.training), job.steps, job.batch_size)),
            *(job.learning_rate, str(dtype).removeprefix("torch."), world.device),
        )

    def _state(self) -> dict[str, Tensor]:
        return {f"weight.{name}": weight for name, weight in self.optimizer.weights.items()} | self.optimizer.moments

    def resume(self) -> None:
        tensors, self.history = read_state(self.folder.path)
        state = self._state()
        if {name: t.shape for name, t in tensors.items()} != {name: t.shape for name, t in state.items()}:
            raise CheckpointError(f"{self.folder.path / STATE} belongs to another model. Remove it to start again.")
        for name, target in state.items():
            self.world.fill(target, tensors[name])
        self.saved_step = len(self.history.losses)
        log.info("Resuming after step %s.", f"{self.saved_step:,}")

    def run(self, on_step: Callable[[Progress], object] | None) -> History:
        job, history, began, first = self.job, self.history, time.monotonic(), len(self.history.losses)
        if not first:
            self._validate()
            began = time.monotonic()
        for done in range(first, job.steps):
            clock = time.monotonic()
            examples = job.training.batch(done, job.batch_size, self.options.seed)
            loss, norm, due = self.gradient(examples, done)
            # Weights are saved only now that they have given a finite gradient, and before it moves them.
            if done > self.saved_step and (done % self.options.save_every == 0 if self.options.save_every else due):
                clock += self._save(final=False)
            rate = job.learning_rate * schedule(done + 1, job.steps, self.options.warmup)
            self.optimizer.update(done + 1, rate, norm / self.options.clip)
            history.losses.append(loss)
            history.tokens += sum(map(len, examples))
            history.seconds += time.monotonic() - clock
            if (done + 1) % job.validate_every == 0 or done + 1 == job.steps:
                self._validate()
            if on_step and self.world.leads:
                left = (time.monotonic() - began) / (done + 1 - first) * (job.steps - done - 1)
                latest = history.validations[-1] if history.validations else None
                on_step(Progress(done + 1, job.steps, loss, history.tokens / history.seconds, left, latest))
        if not self._validation:
            self._measure(job.training.batch(0, 1, 0))  # nothing has tried the last update yet
        self._save(final=True)
        return history

    def gradient(self, examples: list[Example], done: int) -> tuple[float, float, bool]:
        """Leaves the gradient of the mean loss over all the step's targets, however many passes they take.

        Returns that loss, the gradient's norm, and whether it is time for a checkpoint.
        """
        self.learner.train()
        self.optimizer.clear()
        targets, total = sum(len(example.targets) for example in examples), torch.zeros((), device=self.world.device)
        for index, (part, counts) in enumerate(self._passes(examples)):
            seeds = np.random.SeedSequence([self.options.seed, done, index, self.world.rank])
            self.world.seed(int(seeds.generate_state(1)[0]))
            loss = self._loss(part)[0] * (counts / targets)
            (loss * self.world.size).backward()  # FSDP takes the mean over the processes
            total += loss.detach()
        mean, squares, late = self.world.total(total, self.optimizer.squared_norm(), time.monotonic() > self._save_at)
        if not math.isfinite(mean + squares):
            self._diverged("loss" if not math.isfinite(mean) else "gradient", done + 1)
        return mean, math.sqrt(squares), late > 0

    def _passes(self, examples: list[Example]) -> Iterator[tuple[list[Example], bool]]:
        """This process's passes, and whether each counts: one with nothing to do must still join in the others'."""
        most = self.options.pass_tokens or _PASS_TOKENS[self.world.device.type]
        for groups in passes(examples, most, self.world.size):
            yield groups[self.world.rank] or groups[0][-1:], bool(groups[self.world.rank])

    def _loss(self, examples: list[Example]) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad():
            taught = self.teacher.project(examples) if self.teacher else None
        return self.learner(examples, taught, self.options.temperature or _TEMPERATURE)

    @torch.no_grad()
    def _measure(self, examples: list[Example]) -> Validation:
        self.learner.eval()
        results = [(*self._loss(part), counts) for part, counts in self._passes(examples)]
        loss, right = self.world.total(
            sum(loss.double() * counts for loss, _, counts in results),
            sum(right * counts for _, right, counts in results if right is not None),
        )
        step, targets = len(self.history.losses), sum(len(example.targets) for example in examples)
        if not math.isfinite(loss):
            self._diverged("loss", step + 1)
        return Validation(step, loss / targets, None if results[0][1] is None else right / targets)

    def _validate(self) -> None:
        if self._validation:
            self.history.validations.append(found := self._measure(self._validation))
            accuracy = "" if found.accuracy is None else f", accuracy {found.accuracy:.1%}"
            log.info("Step %s: validation loss %.4f%s.", f"{found.step:,}", found.loss, accuracy)

    def _diverged(self, what: str, step: int) -> NoReturn:
        fix = f"Try a learning_rate below {self.job.learning_rate:.2g}."
        if step == 1:
            fix = "Nothing has been learned yet, so check the model's weights, and any numbers in the data."
        raise TrainingError(f"The {what} is not finite at step {step:,}, so training has stopped. {fix}")

    def _save(self, final: bool) -> float:
        """Returns the seconds that it took."""
        began, student = time.monotonic(), self.job.student
        adapter_only = bool(self.options.lora) and student.takes_adapter
        weights = self.world.gather(self.optimizer.weights if adapter_only else self.weights)
        moments = self.world.gather({} if final else self.optimizer.moments)

        def write() -> None:
            state = {f"weight.{name}": weights[name] for name in self.optimizer.weights} | moments
            whole = self.learner.with_whole_table(weights)
            model = student.lora_files(whole) if self.options.lora else student.model_files(whole)
            self.folder.save(model, self.history, None if final else state)

        self.world.lead(write)
        self.saved_step, seconds = len(self.history.losses), time.monotonic() - began
        self._save_at = time.monotonic() + max(_SAVE_SECONDS, seconds / _SAVING_SHARE)
        return seconds
