"""`profile`. Each batch of prompts is run twice, so that no step of one phase is mixed with the other's.

The first run is cold and stops at the first token: that is prefill. The second finds the prompts in the prefix cache
and goes on. Its steps, from when the last prompt has been read, are decode.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fourfold.analysis.cost.blueprint import Config
from fourfold.analysis.cost.meter import Meter
from fourfold.analysis.profiling import runs
from fourfold.analysis.profiling.conditions import built_in_prompts, conditions
from fourfold.analysis.profiling.phases import phase
from fourfold.analysis.profiling.recorder import recording
from fourfold.analysis.profiling.report import Latency, Phase, Prefix, Profile, Replay, Speculation
from fourfold.analysis.profiling.runs import Prompts, Run
from fourfold.analysis.profiling.trace import trace as trace_of
from fourfold.api import Folder, Model, TokenIds, load
from fourfold.engine import Input, reductions
from fourfold.engine.draft_model import DraftModel
from fourfold.engine.inputs import blaming, checked_tokens, vocabulary
from fourfold.errors import InputError
from fourfold.pages import saving
from fourfold.tasks import arguments
from fourfold.tasks.generate import encode_prompts

PROMPT_TOKENS, MAX_TOKENS, BATCHES = 512, 32, 5
MOST_BATCH, MOST_REPEATS = 4096, 10_000

log = logging.getLogger("fourfold")


def profile(
    model: Folder | Model,
    prompts: str | TokenIds | Iterable[str | TokenIds] | None = None,
    *,
    prompt_tokens: int | None = None,
    max_tokens: int | None = None,
    batch: int = 1,
    repeats: int | None = None,
    trace: Folder | None = None,
    overwrite: bool = False,
    **load_arguments: Any,
) -> Profile:
    """Measure a model's prefill and decode apart.

    Args:
        model: A source to load with `load_arguments`, or a loaded model that nothing else is using.
        prompts: Texts or token ids. By default a built-in text of `prompt_tokens` (512, or what fits).
        max_tokens: How many tokens are written after each prompt, greedily. By default 32.
        batch: How many prompts are submitted together.
        repeats: How many times all the prompts are run. By default, enough for five batches.
        trace: A file for a Perfetto trace of the last batch. One that exists is replaced only with `overwrite`.
            If writing it fails, the report is the error's `result`.
    """
    length = None if prompt_tokens is None else arguments.count("prompt_tokens", prompt_tokens)
    new = None if max_tokens is None else arguments.count("max_tokens", max_tokens)
    repeats = None if repeats is None else arguments.count("repeats", repeats, MOST_REPEATS)
    batch = arguments.count("batch", batch, MOST_BATCH)
    texts = None if prompts is None else arguments.strings_or_ids(prompts)[0]
    if texts is not None and (length or not texts):
        raise InputError("Give one or more prompts, or else prompt_tokens for the built-in text.")
    if trace is not None:
        saving.destination(trace, arguments.flag("overwrite", overwrite))
    if isinstance(model, Model) and load_arguments:
        raise InputError(f"This model is already loaded. Give {', '.join(load_arguments)} to `load` instead.")
    loaded = model if isinstance(model, Model) else load(model, **load_arguments)
    ids, new = _workload(loaded, texts, length, new, batch)
    batches = [ids[first : first + batch] for first in range(0, len(ids), batch)]
    batches *= repeats or math.ceil(BATCHES / len(batches))

    meter = Meter(Config.of(loaded.checkpoint), loaded.settings)
    log.info("Measuring %s.", "one batch" if len(batches) == 1 else f"{len(batches):,} batches")
    cold, again, speculation = _measured(loaded, batches, new)
    prefix = _prefix(cold, again) if new and loaded.engine.cache.reuse else None
    at = conditions(
        loaded,
        ids,
        texts is not None,
        load_arguments.get("speculate"),
        max_tokens=new,
        batch=len(batches[0]),
        concurrency=max(len(ran.batch.spans) for run in (*cold, *again) for turn in run.turns for ran in turn.steps),
        cache_state="cold, then warm" if prefix else "cold",
    )
    phases = _phases(loaded, cold, again, meter)
    replay = _replay(loaded, cold, ids[0], new) if new and loaded.checkpoint.spec.reach.levels else None
    report = Profile(at, phases, _latencies(cold, again, warm=prefix is not None), prefix, replay, speculation)
    if trace is not None:
        with saving.keeping(report):
            saving.write(trace, trace_of([cold[-1], *again[-1:]], at), overwrite)
    return report


def _workload(
    model: Model, texts: list[Any] | None, length: int | None, new: int | None, batch: int
) -> tuple[list[Sequence[int]], int]:
    """The prompts' ids, and how many tokens follow each. Only the defaults give way to the context."""
    checkpoint, spec = model.checkpoint, model.checkpoint.spec
    if not spec.generates and new:
        raise InputError(f"{checkpoint.source} ({spec.architecture}) writes no tokens. Leave out max_tokens.")
    follows = spec.generates and spec.architecture != "encoder-decoder"
    limit = spec.context if follows else checkpoint.input_limit
    if texts is None:
        room = limit - (new or min(MAX_TOKENS, limit // 4)) * follows
        length = length or max(1, min(PROMPT_TOKENS, room))
        if length > limit:
            raise InputError(f"prompt_tokens is {length}, but this model reads at most {limit}. Lower it.")
        ids: list[Sequence[int]] = [*built_in_prompts(checkpoint, length, batch)]
    else:
        ids = []
        for index, prompt in enumerate(encode_prompts(checkpoint, texts)):
            with blaming(index):
                ids.append(checked_tokens(prompt, vocabulary(spec, spec.encoder or spec.decoder), limit, "prompt"))
        if len(ids) < batch:
            raise InputError(
                f"There are {len(ids)} prompts, too few for a batch of {batch}. Give more, or lower batch."
            )
    if not spec.generates:
        return ids, 0
    longest = max(ids, key=len)
    new = new or max(1, min(MAX_TOKENS, spec.context - (len(longest) if follows else 1)))
    model.engine.prepare([longest], runs.greedy(model, new, "check"))  # refuses what does not fit
    return ids, new


def _measured(model: Model, batches: Sequence[Prompts], new: int) -> tuple[list[Run], list[Run], Speculation | None]:
    """Each batch's cold run and, if the model writes, its second one."""
    engine, cold, again = model.engine, list[Run](), list[Run]()
    with recording(engine.backend, model.device) as steps:

        def twice(prompts: Prompts, new: int) -> list[Run]:
            if not new:
                return [runs.forward(model, prompts, steps)]
            salt = os.urandom(16).hex()
            first = runs.generate(model, "cold", prompts, runs.greedy(model, 1, salt), steps)
            return [first, runs.generate(model, "again", prompts, runs.greedy(model, new, salt), steps)]

        twice(max(batches, key=lambda each: sum(map(len, each))), min(new, 4))  # compiles, and touches the weights
        before = engine.usage()
        for first, *second in (twice(each, new) for each in batches):
            cold.append(first)
            again += second
        after = engine.usage()
    drafted, accepted = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
    speculation = Speculation(drafted, accepted, accepted / drafted if drafted else None)
    return cold, again, speculation if engine.scheduler.guesser else None


def _requests(done: list[Run]) -> int:
    return sum(len(run.firsts) for run in done)


def _phases(model: Model, cold: list[Run], again: list[Run], meter: Meter) -> dict[str, Phase]:
    outside = "engine and draft model" if isinstance(model.engine.scheduler.guesser, DraftModel) else "engine"
    read = sum(run.prompt_tokens - run.cached_tokens for run in cold)
    phases = {"prefill": phase([turn for run in cold for turn in run.turns], read, meter, outside)}
    if decoding := [pair for run in again for pair in run.decoding()]:
        written = sum(sum(gains) for _, gains in decoding)
        phases["decode"] = phase([turn for turn, _ in decoding], written, meter, outside)
    return phases


def _prefix(cold: list[Run], again: list[Run]) -> Prefix:
    return Prefix(
        cold_cached_tokens=sum(run.cached_tokens for run in cold) / _requests(cold),
        warm_cached_tokens=sum(run.cached_tokens for run in again) / _requests(again),
        warm_replayed_tokens=sum(run.replayed_tokens for run in again) / _requests(again),
    )


def _latencies(cold: list[Run], again: list[Run], warm: bool) -> dict[str, Latency]:
    samples = {
        "first_token_cold" if again else "result": [wait for run in cold for wait in run.waits],
        "first_token_warm": [wait for run in again for wait in run.waits] if warm else [],
        "output_token": [gap for run in again for gap in _gaps(run)],
    }
    return {name: _latency(found) for name, found in samples.items() if found}


def _latency(samples: Sequence[float]) -> Latency:
    p50, p95, p99 = np.percentile(samples, (50, 95, 99), method="inverted_cdf").tolist()
    return Latency(p50, p95, p99, len(samples))


def _gaps(run: Run) -> list[float]:
    """The seconds that each token of decode took. Those that were verified together share their step's."""
    gaps: list[float] = []
    since: dict[int, int] = {}  # a request that sits a turn out is still waiting
    for turn, gains in run.decoding():
        for index, gained in enumerate(gains):
            since.setdefault(index, turn.start)
            if gained:
                gaps += [(turn.end - since.pop(index)) / 1e9 / gained] * gained
    return gaps


def _replay(model: Model, cold: list[Run], prompt: Sequence[int], new: int) -> Replay:
    """How much the decoder ran; and one prompt's tokens, cold and warm, beside a pass that reads every position."""
    batches = [ran.batch for run in cold for turn in run.turns for ran in turn.steps]
    levels = [sum(sum(batch.lengths(level)) for batch in batches) for level in model.checkpoint.spec.reach.levels]
    everything = sum(sum(batch.lengths("tokens")) for batch in batches)
    adapter, options = model.adapters.choose(None), runs.greedy(model, new, os.urandom(16).hex(), logprobs=1)
    same, differences = 0, []
    for _ in range(2 if model.engine.cache.reuse else 1):
        ((written,),) = model.engine.generate([prompt], options, adapter)
        tokens = [*prompt, *written.token_ids]

        def summary(rows: NDArray[np.float32], _: int, positions: range, tokens: list[int] = tokens) -> NDArray[Any]:
            following = rows[range(len(rows)), tokens[positions.start + 1 : positions.stop + 1]]
            return np.stack([rows.argmax(1), following - np.array(reductions.log_sum_exp(rows))], axis=1)

        (full,) = model.engine.forward("tokens", [Input(tokens[:-1])], adapter, summary)
        for (best, logprob), ours in zip(full[len(prompt) - 1 :], written.logprobs or (), strict=True):
            same += int(best) == ours.top[0].token_id
            differences.append(abs(float(np.float32(logprob)) - ours.logprob))
    return Replay(levels[0] / _requests(cold), fmean(levels) / everything, len(differences), same, max(differences))
