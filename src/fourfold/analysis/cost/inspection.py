"""`inspect`: a model's plans are metered on imagined batches, and the results are added up part by part."""

from __future__ import annotations

import logging
import os
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, get_args, overload

from fourfold.analysis.cost import caches, report
from fourfold.analysis.cost.blueprint import Blueprint, Config, read_config
from fourfold.analysis.cost.meter import Cost, Meter
from fourfold.analysis.cost.report import Inspection
from fourfold.analysis.cost.rules import row_count, work_of
from fourfold.analysis.cost.workloads import Run, decode, prefill, prompt_token
from fourfold.backends import machine
from fourfold.backends.plan import Plan, Step, Weight
from fourfold.engine.replay import Mode
from fourfold.errors import InputError
from fourfold.spec import ModelSpec
from fourfold.tasks import arguments
from fourfold.tasks.loading import choose_settings

Source = str | os.PathLike[str] | ModelSpec
Names = dict[str, None]  # a set that keeps its order

MOST = 2**40  # tokens of context, or sequences in a batch
_PART = re.compile(r"(?:en|de)coder\.layers\.\d+|memories\.\d+|drafter|heads")
_NAME = re.compile(r"[\w.]+")

log = logging.getLogger("fourfold")


@overload
def inspect(  # type: ignore[overload-overlap]
    models: Source,
    *,
    context: int | None = None,
    batch: int = 1,
    precision: str | None = None,
    kv: str | None = None,
    replay: str = "exact",
    memory: int | str | None = None,
) -> Inspection: ...
@overload
def inspect(models: Iterable[Source], **options: Any) -> list[Inspection]: ...
def inspect(  # type: ignore[misc]
    models: Source | Iterable[Source],
    *,
    context: int | None = None,
    batch: int = 1,
    precision: str | None = None,
    kv: str | None = None,
    replay: str = "exact",
    memory: int | str | None = None,
) -> Inspection | list[Inspection]:
    """A model's parameters, FLOPs and cache, from its config alone. A list of models gives a list, at one context.

    Args:
        models: A Hugging Face name, a folder or a config file. No weights are downloaded or read.
        context: The tokens in a sequence. By default the most that every one of the models is meant to read.
        batch: The sequences that are held at once.
        precision: As for `load`, like `kv` and `replay`.
        memory: The bytes that it should fit in, or a size such as "80GB". By default this machine's.
    """
    single = isinstance(models, str | bytes | os.PathLike | ModelSpec) or not isinstance(models, Iterable)
    sources: list[Any] = [models] if single else list(models)  # type: ignore[arg-type]
    context = None if context is None else arguments.count("context", context, MOST)
    batch = arguments.count("batch", batch, MOST)
    asked, mode = choose_settings(precision, "cpu", 1, "native", kv), arguments.choice("replay", replay, get_args(Mode))
    available = machine.memory() if memory is None else arguments.size("memory", memory)
    configs = [_config(source) for source in sources]
    found = []
    for source, config in zip(sources, configs, strict=True):
        name = "model" if isinstance(source, ModelSpec) else os.fspath(source)
        tokens = context or min(each.limit for each in configs)
        if tokens > config.spec.context:
            log.warning("%s reads at most %d tokens, so it cannot run at a context of %d.", name, config.limit, tokens)
        meter = Meter(config, asked.settings(name, config.precision, config.in_place))
        found.append(_inspection(name, config, meter, tokens, batch, mode, available))
    return found[0] if single else found


def _config(source: Source) -> Config:
    if isinstance(source, ModelSpec):
        return Config("fourfold", source, "float32", source.context)
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"A model is a hub name, a folder or a config file, not {arguments.describe(source)}.")
    return read_config(source)


def _inspection(
    name: str, config: Config, meter: Meter, context: int, batch: int, replay: Mode, available: int
) -> Inspection:
    spec, model = config.spec, meter.model
    tensors = caches.tensors(spec, meter.settings.kv, context)
    parts = _parts(meter, tensors, context, replay)
    layers = [part for part in parts if ".layers." in part.name]
    first, later = _per_token(model, context, replay)
    held = caches.Pages(spec, meter.settings.kv)
    weights = meter.all_weight_bytes()
    room, each = available - weights, held.bytes(context)
    longest = bisect_right(range(1, config.limit + 1), room, key=lambda tokens: batch * held.bytes(tokens))
    points = []
    for tokens in _contexts(context):
        prompt, token = _per_token(model, tokens, replay)
        points.append(report.Point(tokens, batch * held.bytes(tokens), prompt.flops, token.flops))
    return Inspection(
        model=name,
        family=config.family,
        architecture=spec.architecture,
        precision=meter.settings.precision,
        kv=meter.settings.kv,
        replay=replay,
        context=context,
        max_context=config.limit,
        batch=batch,
        parameters=_parameters(model, parts),
        flops=report.Flops(first.flops, later.flops, first.attention_flops, later.attention_flops),
        cache=report.Cache(
            global_bytes_per_token=sum(each.bytes_per_token for each in tensors if each.kind == "global"),
            source_bytes_per_token=sum(each.bytes_per_token for each in tensors if each.kind == "source"),
            window_bytes=sum(each.bytes for each in tensors if each.kind == "window"),
            total_bytes=batch * each,
            tensors=tensors,
        ),
        memory=report.Memory(
            weight_bytes=weights,
            needed_bytes=weights + batch * each,
            available_bytes=available,
            fits=batch * each <= room,
            largest_batch=max(0, room // each) if each else None,
            longest_context=longest,
        ),
        layers=tuple(layers),
        other_parts=tuple(part for part in parts if ".layers." not in part.name),
        by_context=tuple(points),
    )


def _contexts(longest: int) -> list[int]:
    return [*(2**power for power in range(4, (longest - 1).bit_length())), longest]


def _per_token(model: Blueprint, context: int, replay: Mode) -> tuple[Cost, Cost]:
    """The FLOPs alone, of prefill and of decode."""

    def flops(runs: list[Run]) -> Cost:
        works = [work_of(step, run.batch) for run in runs for step in model.plans[run.program]]
        return Cost(2 * sum(work.products for work in works), 2 * sum(work.attention for work in works))

    return flops(prefill(model.spec, context, replay)) / context, flops(decode(model.spec, context))


def _part_of(name: str) -> str:
    """The part that a parameter or a cache belongs to."""
    found = _PART.match(name)
    return found[0] if found else "embeddings" if name == "tokens" or ".embedding." in name else "other"


def _located(plan: Plan) -> Iterator[tuple[str, Step]]:
    """Each step with its part: that of its weights, or else of the step before."""
    part = "embeddings"
    for step in plan:
        if name := next((weight.name for weight in step.uses(Weight) if _NAME.fullmatch(weight.name)), None):
            tied_head = name.endswith("tokens") and "table" not in step.arguments
            part = "heads" if tied_head else _part_of(name)
        yield part, step


def _metered(meter: Meter, runs: list[Run]) -> dict[str, Cost]:
    costs: dict[str, Cost] = defaultdict(Cost)
    for run in runs:
        for part, step in _located(meter.model.plans[run.program]):
            costs[part] += meter.cost(step, run.batch)
    return costs


def _active(model: Blueprint, runs: list[Run]) -> Counter[str]:
    """By part, the parameters that runs of one token use."""
    shares: dict[str, float] = {}
    for step, batch in ((step, run.batch) for run in runs for step in model.plans[run.program]):
        if row_count(step, batch) and not (work := work_of(step, batch)).looks_up:
            for argument, weight in step.arguments.items():
                # A weight that was worked out from parameters has their names in its own.
                for name in _NAME.findall(weight.name) if isinstance(weight, Weight) else ():
                    shares[name] = work.shares.get(argument, 1)
    active: Counter[str] = Counter()
    for name in shares.keys() & model.parameters.keys():
        active[_part_of(name)] += round(shares[name] * model.parameters[name])
    return active


def _roles_and_reads(model: Blueprint, runs: list[Run]) -> tuple[dict[str, Names], dict[str, Names]]:
    """By part: the words for what it does, and the caches of other parts that it attends to."""
    roles, reads = defaultdict[str, Names](dict), defaultdict[str, Names](dict)
    for run in runs:
        for part, step in _located(model.plans[run.program]):
            work = work_of(step, run.batch)
            borrowed = [owner for owner in work.cached if _part_of(owner) != part]
            reads[part] |= dict.fromkeys(borrowed)
            if work.role:
                shared = borrowed and step.op == "attend" and not step.arguments["cross"]
                roles[part][f"shared {work.role}" if shared else work.role] = None
    return roles, reads


def _parts(meter: Meter, tensors: tuple[report.CacheTensor, ...], context: int, replay: Mode) -> list[report.Part]:
    model, spec = meter.model, meter.model.spec
    prompt, token = prefill(spec, context, replay), decode(spec, context)
    first, later = _metered(meter, prompt), _metered(meter, token)
    active_first, active_later = _active(model, prompt_token(spec, replay)), _active(model, token)
    sizes: Counter[str] = Counter()
    for name, size in model.parameters.items():
        sizes[_part_of(name)] += size
    own: dict[str, list[report.CacheTensor]] = defaultdict(list)
    for tensor in tensors:
        own[_part_of(tensor.owner)].append(tensor)
    roles, reads = _roles_and_reads(model, [*prompt, *token])
    layers = [f"{name}.layers.{index}" for name, stack in spec.stacks.items() for index in range(len(stack.layers))]
    parts = []
    for name in dict.fromkeys([*layers, *sorted({*sizes, *first, *later})]):
        parts.append(
            report.Part(
                name=name,
                role=" + ".join(roles[name]),
                reads=tuple(reads[name]),
                parameters=sizes[name],
                active_prefill=active_first[name],
                active_decode=active_later[name],
                prefill_flops=first[name].flops / context,
                decode_flops=later[name].flops,
                cache_bytes_per_token=sum(
                    each.bytes_per_token for each in own[name] if each.kind in ("global", "source")
                ),
                cache_bytes=sum(each.bytes for each in own[name]),
            )
        )
    return parts


def _parameters(model: Blueprint, parts: list[report.Part]) -> report.Parameters:
    kinds: Counter[str] = Counter()
    for name, size in model.parameters.items():
        kinds[_kind(name)] += size
    return report.Parameters(
        **{kind: kinds[kind] for kind in ("backbone", "engram", "engram_projections", "drafter")},
        total=kinds.total(),
        active_prefill=sum(part.active_prefill for part in parts),
        active_decode=sum(part.active_decode for part in parts),
    )


def _kind(parameter: str) -> str:
    if parameter.endswith(".table"):
        return "engram"
    if ".engram." in parameter:
        return "engram_projections"
    return "drafter" if _part_of(parameter) == "drafter" else "backbone"
