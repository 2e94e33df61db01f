"""From the arguments of `load` to an engine. All that can be checked is, before anything slow is done."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from fourfold import storage
from fourfold.backends import Backend, Settings, default_kv, open_backend
from fourfold.backends.machine import cores
from fourfold.engine import Engine
from fourfold.engine.cache import Caching
from fourfold.engine.draft_model import DraftModel
from fourfold.engine.prefix_folder import LIMIT_BYTES, PrefixFolder
from fourfold.engine.replay import Mode
from fourfold.engine.speculation import Guesser, Lookup, OwnDrafter
from fourfold.errors import InputError
from fourfold.families import Checkpoint, open_checkpoint
from fourfold.families.adapter import open_base
from fourfold.families.files import OnlyAdapter
from fourfold.spec import Precision
from fourfold.spec.packing import PACKINGS
from fourfold.tasks import arguments
from fourfold.tasks.devices import choose_device

AskedKV = Literal["float32", "bfloat16", "int8", "fp8", "fp4"]

log = logging.getLogger("fourfold")

MOST_THREADS = 1024
_PROBE = "The 12 quick foxes don't jump; naïve ones do.\n"


@dataclass(frozen=True)
class Asked:
    """Settings, of which a checkpoint decides those that are None."""

    backend: str
    device: str
    threads: int
    precision: Precision | None
    kv: AskedKV | None
    shard: bool = False

    def settings(self, source: str, own: Precision, in_place: bool) -> Settings:
        """For a checkpoint with that name and precision, which may be one that runs as it is stored."""
        precision = self.precision or own
        if self.shard and not in_place:
            raise InputError(f"{source} has no experts or tables that can be shared out. Leave out shard.")
        kv = self.kv or default_kv(precision, self.device)
        if in_place:  # its cache has formats of its own, which only an explicit float32 turns off
            kv = "float32" if self.kv == "float32" else "fp4"
            if precision in ("int8", "int4"):
                raise InputError(f"{source} runs as it is stored, and not with {precision}. Leave that out.")
        return Settings(precision, kv, self.device, self.threads, self.shard)

    def open(self, checkpoint: Checkpoint) -> tuple[Backend, Settings]:
        if self.kv in PACKINGS and checkpoint.spec.decoder is None:
            raise InputError(
                f"{checkpoint.source} is an encoder, which keeps no KV cache for kv={self.kv!r} to shrink. Leave that "
                "out. For smaller weights, use precision='int8'."
            )
        settings = self.settings(checkpoint.source, checkpoint.precision, checkpoint.in_place)
        return open_backend(self.backend, checkpoint, settings), settings


def choose_settings(
    precision: object, device: object, threads: object, backend: str, kv: object, shard: object = False
) -> Asked:
    arguments.choice("backend", backend, ("native", "reference", "triton"))
    asked_precision = None if precision is None else arguments.choice("precision", precision, get_args(Precision))
    asked_kv = None if kv is None else arguments.choice("kv", kv, get_args(AskedKV))
    integer = asked_precision in ("int8", "int4")
    if backend == "reference" and integer:
        raise InputError(f"The reference backend runs float32 and bfloat16. For {precision}, use the native one.")
    count = choose_threads(threads)
    chosen = choose_device("cpu" if device is None and integer and backend == "native" else device)
    if backend == "triton" and chosen == "cpu":
        raise InputError("The triton backend needs a GPU. On the CPU, use the native one.")
    if backend == "triton" and shard:
        raise InputError("The triton backend runs on one GPU. For shard, use the native one.")
    if backend == "native" and integer and chosen != "cpu":
        raise InputError(f"On a GPU, {precision} needs backend='triton'. Or use device='cpu'.")
    return Asked(backend, chosen, count, asked_precision, asked_kv, arguments.flag("shard", shard))


def choose_threads(threads: object) -> int:
    return cores() if threads is None else arguments.count("threads", threads, MOST_THREADS)


def choose_caching(replay: object, prefixes: object, memory: object, prefix_memory: object, disk: object) -> Caching:
    mode = arguments.choice("replay", replay, get_args(Mode))
    sizes = {"cache_memory": memory, "prefix_memory": prefix_memory, "prefix_disk": disk}
    total, kept, on_disk = (None if size is None else arguments.size(name, size) for name, size in sizes.items())
    if not isinstance(prefixes, bool) and not _is_name(prefixes):
        raise InputError(f"prefix_cache must be True, False or a folder, not {arguments.describe(prefixes)}.")
    if on_disk is not None and isinstance(prefixes, bool):
        raise InputError("prefix_disk limits the prefix cache's folder, but there is none. Name one as prefix_cache.")
    if kept is not None and prefixes is False:
        raise InputError("prefix_memory limits the prefix cache, which is off. Leave out one of the two.")
    folder = PrefixFolder(prefixes, on_disk or LIMIT_BYTES) if isinstance(prefixes, str | os.PathLike) else None
    return Caching(mode, total, prefixes is not False, kept, folder)


def open_source(name: str, source: object) -> Checkpoint:
    if not isinstance(source, str | os.PathLike) or not _is_name(source):
        raise InputError(f"{name} must be a Hugging Face name or a folder, not {arguments.describe(source)}.")
    return open_checkpoint(source if isinstance(source, str) else Path(source))


def open_adapted(name: str, source: object, adapter: object = None) -> tuple[Checkpoint, object]:
    """A model and its default adapter. A source that is an adapter stands for its base model with that adapter."""
    try:
        return open_source(name, source), adapter
    except OnlyAdapter as found:
        folder = found.folder
    if adapter is not None:
        raise InputError(f"{source} is an adapter already. Leave out adapter, or load the base model instead.")
    return open_base(str(source), folder), source


def open_engine(checkpoint: Checkpoint, asked: Asked, caching: Caching, speculate: object) -> tuple[Engine, Settings]:
    spec, draft = checkpoint.spec, _check_speculation(checkpoint, speculate)
    backend, settings = asked.open(checkpoint)
    guesser: Guesser | None = None
    if draft:
        draft_backend = replace(asked, shard=False).open(draft)[0]
        # The two hold the same tokens, so they share the memory as their pages do.
        own, its = _page_bytes(backend), _page_bytes(draft_backend)
        caching = replace(caching, memory_bytes=caching.memory_bytes or backend.cache_bytes)
        following = replace(_share(caching, its, own + its), replay="exact", folder=None)
        caching = _share(caching, own, own + its)
        guesser = DraftModel(draft.spec, draft_backend, following, spec)
    elif speculate == "lookup":
        guesser = Lookup()
    elif speculate == "self" and spec.drafter:
        guesser = OwnDrafter(backend, spec.drafter)
    if caching.folder:
        code = storage.code_digest("backends", "engine", "model", "spec", "batch.py")
        formats = settings.precision, settings.kv, asked.backend, settings.device.partition(":")[0]
        identity = storage.digest(checkpoint.fingerprint, formats, getattr(backend, "target", None), code)
        caching = replace(caching, identity=identity)
    engine = Engine(checkpoint, backend, caching, guesser)
    if caching.folder and not engine.cache.reuse:  # no error, since one server's models are all loaded alike
        log.warning(
            "%s (%s) has no prefixes to cache, so it leaves the folder empty.", checkpoint.source, spec.architecture
        )
    return engine, settings


def _share(caching: Caching, part: int, whole: int) -> Caching:
    memory, kept = (size and size * part // whole for size in (caching.memory_bytes, caching.prefix_bytes))
    return replace(caching, memory_bytes=memory, prefix_bytes=kept)


def _check_speculation(checkpoint: Checkpoint, speculate: object) -> Checkpoint | None:
    """The draft model, if one is named."""
    if speculate is False or speculate is None:
        return None
    spec, source = checkpoint.spec, checkpoint.source
    if not _is_name(speculate):
        raise InputError(
            f"speculate must be False, 'lookup', 'self' or a draft model, not {arguments.describe(speculate)}."
        )
    if not spec.generates:
        raise InputError(f"{source} ({spec.architecture}) does not generate, so it cannot speculate. Leave that out.")
    if speculate == "self" and not spec.drafter:
        raise InputError(f"{source} has no draft layers for speculate='self'. Use 'lookup', or name a draft model.")
    if speculate in ("lookup", "self"):
        return None
    draft = open_source("speculate", speculate)
    has_source = spec.architecture == "encoder-decoder"
    if not draft.spec.generates or (draft.spec.architecture == "encoder-decoder") != has_source:
        wanted = "an encoder-decoder" if has_source else "a decoder or a causal encoder-decoder"
        raise InputError(f"{draft.source} cannot draft for {source}. Name {wanted} that generates text.")
    ours, theirs = checkpoint.tokenizer, draft.tokenizer
    if ours and theirs and ours.encode(_PROBE) != theirs.encode(_PROBE):
        raise InputError(f"{draft.source} cannot draft for {source}: their tokenizers differ. Name one of its family.")
    return draft


def _is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))


def _page_bytes(backend: Backend) -> int:
    return backend.pages.page_bytes + backend.windows.page_bytes
