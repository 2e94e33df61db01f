"""One call from data to a recommendation."""

from __future__ import annotations

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any, get_args

import numpy as np

from fourfold import backends, families, training
from fourfold.analysis import cost
from fourfold.analysis.comparison import budget
from fourfold.analysis.comparison.contests import CONTESTS, Contest, Marks
from fourfold.analysis.comparison.results import Comparison, Conditions, Result, Spread
from fourfold.analysis.comparison.verdict import figure, gap, recommend, spread
from fourfold.api import Model, load
from fourfold.errors import InputError, TaskError
from fourfold.pages import saving
from fourfold.spec import Architecture
from fourfold.storage import log
from fourfold.tasks import arguments
from fourfold.training import Options, Progress, Trained, scratch
from fourfold.training.options import Folder, checked
from fourfold.training.records import Data, read_table
from fourfold.training.world import joined

_READING = ("column", "pair_column", "target_column", "format", "encoding", "delimiter", "header_line", "no_quotes")
_LEARNING = ("width", "layers", "learning_rate", "dropout", "device", "threads", "overwrite")
_OPTIONS = (*_READING, *_LEARNING, "labels", "max_length", "vocabulary", "batch_size", "seed")
_DEFAULTS = {"width": 128, "layers": 4, "dropout": 0.0}
_ROUNDS = 9
_MOST_SEEDS, _MOST_TOKENS = 1000, 10**12


@dataclass
class _Entrant:
    lesson: dict[str, Any]  # the arguments of `train`
    runs: list[Trained] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)


def compare(
    task: str,
    data: Data,
    *,
    validation: Data | None = None,
    architectures: Iterable[str] | None = None,
    seeds: int = 3,
    tokens: int | None = None,
    output: Folder | None = None,
    keep: Folder | None = None,
    on_step: Callable[[Progress], object] | None = None,
    **options: Any,
) -> Comparison:
    """Train each architecture that can do a task from nothing, at equal parameters and tokens, and say which to choose.

    Args:
        task: "classify", "language-model" or "translate".
        data: A file, a list of files, or a list of dicts that are the rows, as for `train`.
        validation: The data that quality is measured on. By default a tenth of `data` is held out.
        architectures: By default, all that can do the task.
        seeds: How many runs each gets.
        tokens: How much text each run reads. By default all the runs take a few minutes on two cores.
        output: A file for the page of plots. If writing it fails, the comparison is the error's `result`.
        keep: A folder for the trained models. The same call then resumes where it stopped.
        on_step: Called after each step, with the `Progress` of all the runs together.
        options: These of `train`: width (128), layers (4), vocabulary, max_length, batch_size, learning_rate, dropout
            (0), seed (the first), device, threads, overwrite, labels, and those that say how a file is read.
    """
    kind = CONTESTS[arguments.choice("task", task, tuple(CONTESTS))]
    names, settings = _architectures(task, architectures), _checked(kind, options)
    numbers = range(settings.seed, settings.seed + arguments.count("seeds", seeds, _MOST_SEEDS))
    tokens = None if tokens is None else arguments.count("tokens", tokens, _MOST_TOKENS)
    if output is not None:
        files = (file for each in (data, validation) for file in (each if isinstance(each, list | tuple) else [each]))
        saving.destination(output, settings.overwrite, files, saving.HTML)
    if keep is not None and (not isinstance(keep, str | os.PathLike) or not os.fspath(keep)):
        raise InputError(f"keep must be a folder's name, not {arguments.describe(keep)}.")
    with tempfile.TemporaryDirectory(prefix="fourfold-") as temporary, _without_notices(families, backends, cost):
        workspace = Path(temporary)
        contest = _contest(kind, data, validation, tokens or kind.usual_tokens, settings, workspace)
        steps, batch_size = budget.schedule(contest, tokens, settings.batch_size)
        entrants = _equal_entrants(contest, names, steps, batch_size, workspace)
        read = round(steps * batch_size * contest.tokens_each)
        log.info("Training %s models, each on %s tokens.", len(names) * len(numbers), f"{read:,}")
        _train(contest, entrants, numbers, Path(keep or workspace), on_step)
        models = {name: _loaded(entrant.runs[0], settings) for name, entrant in entrants.items()}
        conditions = _conditions(contest, numbers, steps, batch_size, models[names[0]])
        comparison = _judged(task, contest, entrants, models, conditions)
    if output is not None:
        with saving.keeping(comparison):
            comparison.save(output, settings.overwrite)
    return comparison


def _architectures(task: str, asked: Iterable[str] | None) -> list[Architecture]:
    kind = CONTESTS[task]
    if asked is None:
        return kind.entrants()
    known: tuple[Architecture, ...] = get_args(Architecture)
    names = {arguments.choice("Each architecture", name, known) for name in arguments.strings(asked)[0]}
    for name in names & kind.left_out.keys():
        raise TaskError(f"The {name} cannot do {task}: {kind.left_out[name]}. Use {', '.join(kind.entrants())}.")
    if len(names) < 2:
        raise InputError(f"A comparison needs two architectures or more. Choose among {', '.join(kind.entrants())}.")
    return [name for name in known if name in names]


def _checked(kind: type[Contest], options: dict[str, Any]) -> Options:
    known = ("validation", "architectures", "seeds", "tokens", "output", "keep", *_OPTIONS)
    arguments.only_known("compare", options, known)
    given = {name: value for name, value in options.items() if value is not None}
    return checked(_DEFAULTS | given | {"objective": kind.reads_as, "architecture": "decoder"})


def _contest(
    kind: type[Contest], data: Data, validation: Data | None, tokens: int, settings: Options, workspace: Path
) -> Contest:
    table = read_table(data, kind.reads_as, settings)
    kept = kind.checked(table)
    if validation is None:
        kept, held = budget.held_out(kept, kind.most_held)
    else:
        other = read_table(validation, kind.reads_as, settings, "validation")
        if other.has_pairs != table.has_pairs:
            raise InputError("Only one of the data and the validation has pairs of texts. Give both the same columns.")
        held = kind.checked(other)
    if not kept or not held:
        raise InputError(f"The {'validation' if kept else 'data'} has no text. Give some.")
    kept = budget.enough(kept, tokens)
    labelled = kind.reads_as == "classify"
    texts = replace(table, records=[replace(each, target=None) for each in kept] if labelled else kept).texts()
    (folder := workspace / "tokenizer").mkdir()
    with joined("cpu", settings.threads):
        lender = scratch.create(folder, settings, 8, texts, None)
    return kind(table, kept, held, lender, settings)


def _equal_entrants(
    contest: Contest, names: list[Architecture], steps: int, batch_size: int, workspace: Path
) -> dict[Architecture, _Entrant]:
    settings = contest.options
    shared = {name: getattr(settings, name) for name in _LEARNING}
    shared |= {"tokenizer": contest.lender.folder, "steps": steps, "batch_size": batch_size}
    lessons = {name: contest.lesson(name) | shared | {"architecture": name} for name in names}
    with _without_notices(training), joined(settings.device, settings.threads):
        widths = budget.equal_sizes(lessons, workspace)
    return {name: _Entrant(lessons[name] | {"feed_forward": widths[name]}) for name in names}


def _train(
    contest: Contest,
    entrants: Mapping[Architecture, _Entrant],
    seeds: range,
    folder: Path,
    on_step: Callable[[Progress], object] | None,
) -> None:
    runs = [(seed, name, entrant) for seed in seeds for name, entrant in entrants.items()]
    step_tokens = contest.tokens_each * runs[0][2].lesson["batch_size"]
    for index, (seed, name, entrant) in enumerate(runs):

        def report(now: Progress, index: int = index) -> None:
            later = (len(runs) - index - 1) * now.steps
            left = now.seconds_left + later * step_tokens / now.tokens_per_second
            if on_step:
                on_step(replace(now, step=index * now.steps + now.step, steps=len(runs) * now.steps, seconds_left=left))

        with _without_notices(training):
            run = training.train(
                folder / f"{name}-{seed}", **entrant.lesson, validation=False, seed=seed, on_step=report
            )
            marks = contest.marks(_loaded(run, contest.options))
        entrant.runs.append(run)
        entrant.marks.append(marks)
        quality = figure(np.average(marks, weights=contest.weights), contest.metric)
        log.info("%s/%s  %s, seed %s: %s %s", index + 1, len(runs), name, seed, contest.metric, quality)


@contextmanager
def _without_notices(*packages: ModuleType) -> Iterator[None]:
    """Each run would say the same few things, about folders that the user never sees."""
    folders = tuple(folder for package in packages for folder in package.__path__)

    def passes(record: logging.LogRecord) -> bool:
        is_notice = record.levelno <= logging.INFO or hasattr(record, "pause")
        return not (is_notice and record.pathname.startswith(folders))

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)


def _loaded(run: Trained, settings: Options) -> Model:
    return load(run.folder, device=settings.device, threads=settings.threads, prefix_cache=False)


def _speeds(contest: Contest, models: Mapping[Architecture, Model]) -> dict[Architecture, Spread]:
    """In turns, so that whatever else the machine is doing slows all alike. The first round warms up."""
    workloads = {name: contest.workload(model) for name, model in models.items()}
    rates: dict[Architecture, list[float]] = {name: [] for name in models}
    for _ in range(1 + _ROUNDS):
        for name, (work, units) in workloads.items():
            began = time.perf_counter()
            work()
            rates[name].append(units / (time.perf_counter() - began))
    return {name: spread(found[1:]) for name, found in rates.items()}


def _conditions(contest: Contest, seeds: range, steps: int, batch_size: int, model: Model) -> Conditions:
    assert contest.options.width and contest.options.layers
    return Conditions(
        seeds=tuple(seeds),
        width=contest.options.width,
        layers=contest.options.layers,
        vocabulary=contest.lender.spec.vocabulary,
        steps=steps,
        batch_size=batch_size,
        tokens=round(steps * batch_size * contest.tokens_each),
        training_rows=len(contest.kept),
        held_out_rows=len(contest.held),
        prompt_tokens=contest.prompt,
        reply_tokens=contest.reply,
        device=model.device,
        threads=model.threads,
    )


def _judged(
    task: str,
    contest: Contest,
    entrants: Mapping[Architecture, _Entrant],
    models: Mapping[Architecture, Model],
    conditions: Conditions,
) -> Comparison:
    sign, shares = 1 if contest.higher_is_better else -1, contest.weights / contest.weights.sum()
    merits = {name: sign * np.array(entrant.marks) for name, entrant in entrants.items()}
    best, timed = max(merits.values(), key=lambda marks: marks.mean(0) @ shares), _speeds(contest, models)
    results = []
    for name, entrant in entrants.items():
        spec, runs = models[name].checkpoint.spec, entrant.runs
        trained = replace(spec, heads={head: each for head, each in spec.heads.items() if head != "embedding"})
        results.append(
            Result(
                architecture=name,
                parameters=scratch.parameters(trained),
                feed_forward=budget.feed_forward(spec),
                tokens=round(np.mean([run.tokens for run in runs])),
                quality=spread(np.array(entrant.marks) @ shares),
                behind_best=gap(best, merits[name], shares),
                speed=timed[name],
                training_tokens_per_second=conditions.tokens
                / median(run.seconds for run in runs),  # the first warms up
                cache_bytes=_cache_bytes(models[name], contest),
                losses=tuple(np.mean([run.losses for run in runs], axis=0).tolist()),
            )
        )
    guesses = contest.guesses()
    over_baseline = gap(best, np.tile(sign * guesses, (len(best), 1)), shares)
    return Comparison(
        *(task, contest.metric, contest.higher_is_better, contest.unit, float(guesses @ shares), contest.baseline),
        tuple(results),
        dict(contest.left_out),
        recommend(results, contest.metric, over_baseline, contest.baseline),
        conditions,
    )


def _cache_bytes(model: Model, contest: Contest) -> int:
    has_source = model.architecture == "encoder-decoder"
    tokens = (contest.reply or contest.prompt) if has_source else contest.prompt + contest.reply
    cache = cost.inspect(model.checkpoint.spec, context=tokens, precision=model.precision).cache
    return round(
        cache.global_bytes_per_token * tokens + cache.source_bytes_per_token * contest.prompt + cache.window_bytes
    )
