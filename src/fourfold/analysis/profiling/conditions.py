"""The prompts of a profile, and everything else that its figures depend on."""

from __future__ import annotations

import platform
import random
from collections.abc import Sequence
from importlib import metadata
from itertools import cycle, islice
from typing import Any

from llvmlite import binding

import fourfold
from fourfold import storage
from fourfold.analysis.profiling.report import Conditions
from fourfold.api import Model
from fourfold.backends import machine
from fourfold.backends.sample import sample_text
from fourfold.engine.inputs import vocabulary
from fourfold.engine.speculation import Lookup, OwnDrafter
from fourfold.families import Checkpoint
from fourfold.pages.tables import size

_BACKENDS = {"CpuBackend": "native", "CudaBackend": "triton"}


def built_in_prompts(checkpoint: Checkpoint, length: int, count: int) -> list[list[int]]:
    """The package's sample text, each from another place and round again. With no tokenizer, random ids."""
    if checkpoint.tokenizer is None:
        spec, chance = checkpoint.spec, random.Random(0)
        ids = range(vocabulary(spec, spec.encoder or spec.decoder))
        allowed = [token for token in ids if token != checkpoint.image_token]
        return [chance.choices(allowed, k=length) for _ in range(count)]
    tokens = checkpoint.tokenizer.encode(sample_text(), False)
    starts = (len(tokens) * index // count for index in range(count))
    return [list(islice(cycle(tokens), start, start + length)) for start in starts]


def conditions(
    model: Model, prompts: Sequence[Sequence[int]], own: bool, speculate: object, **workload: Any
) -> Conditions:
    """`speculate` is the argument of `load`, where it is known: the engine does not keep a draft model's name."""
    engine, adapter, guesser = model.engine, model.adapters.choose(None), model.engine.scheduler.guesser
    guesses = {Lookup: "lookup", OwnDrafter: "self"}.get(type(guesser), str(speculate or "a draft model"))
    origin = "the built-in text" if model.checkpoint.tokenizer else "random ids"
    return Conditions(
        model=model.checkpoint.source,
        architecture=model.architecture,
        adapter=adapter.source if adapter else None,
        precision=model.precision,
        kv=model.settings.kv,
        replay=engine.cache.caching.replay,
        speculate=guesses if guesser else None,
        backend=_BACKENDS.get(type(engine.backend).__name__, "reference"),
        device=model.device,
        threads=model.threads,
        prompts=f"own prompts {storage.digest([list(each) for each in prompts])[:8]}" if own else origin,
        prompt_tokens=sum(map(len, prompts)) / len(prompts),
        hardware=_hardware(model),
        versions={
            "fourfold": fourfold.__version__,
            "Python": platform.python_version(),
            **{name: metadata.version(name) for name in ("llvmlite", "numpy", "torch")},
        },
        **workload,
    )


def _hardware(model: Model) -> dict[str, str]:
    found = {
        "processor": f"{platform.machine()} {binding.get_host_cpu_name()}",
        "cores": str(machine.cores()),
        "memory": size(machine.memory()),
    }
    if target := getattr(model.engine.backend, "target", None):
        found["kernels"] = target.name
    if model.device != "cpu":
        import torch

        found["GPU"] = torch.cuda.get_device_name(model.device)
    return found
