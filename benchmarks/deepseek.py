"""DeepSeek-V4.1 at its real widths, but with fewer layers and experts, all random: `python -m benchmarks.deepseek`.

It measures decoding against the memory-bandwidth limit, time per token as the context grows, prefill, and generation
from disk under a cap on memory. The checkpoint takes 5.7 GB, and is deleted afterwards unless --folder names its place.
"""

import argparse
import mmap
import os
import resource
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path
from statistics import median
from time import monotonic_ns, perf_counter
from typing import Any

import numpy as np

import fourfold
from benchmarks.command import new_parser, table_head, table_row
from benchmarks.machine import peak_memory_mb
from benchmarks.timing import generation_seconds
from fourfold.backends.cpu.limits import bytes_per_second
from fourfold.backends.plan import Step
from fourfold.batch import PAGE_TOKENS, Batch, Span, pages_for

# The published config's, but for the counts of layers, experts and Engram rows. Half of these layers have an indexer,
# where a fifth of the real ones do.
CONFIG = dict(
    vocab_size=129280, hidden_size=5120, max_position_embeddings=1048576, hc_mult=4, hc_sinkhorn_iters=20,
    num_attention_heads=64, head_dim=512, qk_rope_head_dim=64, q_lora_rank=1280, o_groups=8, o_lora_rank=1024,
    sliding_window=128, index_n_heads=32, index_head_dim=128, index_topk=512,
    candidate_topk_blocks=2048, candidate_block_size=8, moe_intermediate_size=2304, num_experts_per_tok=6,
    swiglu_limit=10.0, engram_max_ngram_size=4, engram_n_heads=8, engram_head_dim=256,
    num_hidden_layers=6, compress_ratios=[0, 2, 2, 1, 1, 1], kv_source_layer_ids=[1, 3],
    index_source_layer_ids=[1, 3, 5], candidate_source_layer_id=3, n_routed_experts=14,
    engram_layer_ids=[1], engram_vocab_size=40000, num_nextn_predict_layers=0,
)  # fmt: skip
CONTEXTS = (4000, 16000, 64000)
ROUNDS, PROMPT, CAP_BYTES = 24, 256, 2**30


def write(folder: Path) -> None:
    from tests.deepseek import random_checkpoint

    if not (folder / "model.safetensors.index.json").exists():
        random_checkpoint.write(folder, shards=4, **CONFIG)
        fourfold.load(folder, device="cpu").generate([5, 6], max_tokens=2)  # so that every later start is warm


def fill(store: Any, caches: dict[str, Any], pages: int) -> None:
    """Pages of valid random rows, since a real prefill of the longest context would take many minutes."""
    import torch

    from fourfold.model.formats import FORMATS

    random, parts = np.random.default_rng(0), []
    for keys in caches.values():
        x = torch.from_numpy(random.standard_normal((8192, keys.key_dim), np.float32))
        rows = (FORMATS[keys.format].encode(x) if keys.format else x.view(torch.uint8)).numpy()
        parts.append(rows[random.integers(len(rows), size=(pages, PAGE_TOKENS // keys.ratio))].reshape(pages, -1))
    store.reserve(pages)
    store.write(range(pages), np.hstack(parts))


def shards_of(model: Any) -> list[Any]:
    return list({id(place.file): place.file for place in model.checkpoint.mapped.places.values()}.values())


def weight_bytes(model: Any, step: Step) -> int:
    """What one token reads in a step."""
    given, mapped = step.arguments, model.checkpoint.mapped
    if step.op == "experts":
        every = sum(mapped[given[name].name].size for name in ("gate", "up", "down"))
        return every * (given["routes"].width // 2) // given["gate"].shape[0]
    return mapped[given["weight"].name].size if step.op == "project" else 0


def decode(folder: Path) -> None:
    model: Any = fourfold.load(folder, device="cpu")
    backend, spec, random = model.engine.backend, model.checkpoint.spec, np.random.default_rng(0)
    for shard in shards_of(model):
        shard[:: mmap.PAGESIZE].sum()  # so that all the experts are in memory
    pages = list(range(pages_for(max(CONTEXTS) + 1)))
    fill(backend.pages, spec.caches("own"), len(pages))
    fill(backend.windows, spec.caches("window"), 16)
    program, windows = backend.program("tokens"), [page % 16 for page in pages]
    program.times = array("q", [0]) * len(program.calls)
    times: dict[int, list[np.ndarray]] = {context: [] for context in CONTEXTS}
    for _ in range(ROUNDS):  # in turn, so that any drift of the machine's speed falls on all alike
        for context in CONTEXTS:
            token, *before = random.integers(5, spec.vocabulary, 1 + spec.lookback).tolist()
            used = pages_for(context + 1)
            span = Span([token], range(1), context, pages[:used], windows=windows[:used], before=before, needed=context)
            start = monotonic_ns()
            assert np.isfinite(backend.run("tokens", Batch([span]))).all()
            times[context].append(np.diff(program.times, prepend=start) / 1e9)

    plan = backend.bundle.plan("tokens")
    size, head = sum(weight_bytes(model, step) for step in plan), weight_bytes(model, plan[-1])
    limit = max(bytes_per_second(2**power, model.settings.threads) for power in (28, 29, 30))  # it varies
    print(
        f"A token reads {size / 1e9:.2f} GB of weights ({head / 1e9:.2f} in the head), at most {limit / 1e9:.1f} GB/s."
    )
    print(table_head([], ["Context", "ms a token", "Of the limit", "Without the head", "Indexer, ms"]))
    ops = np.array([step.op for step in program.lowering.steps])
    for context, rounds in times.items():
        whole, layers = (median(each[:stop].sum() for each in rounds) for stop in (None, -1))
        indexer = median(each[ops == "select_entries"].sum() for each in rounds)
        shares = f"{size / limit / whole:.0%}", f"{(size - head) / limit / layers:.0%}"
        print(table_row(context, f"{1e3 * whole:.1f}", *shares, f"{1e3 * indexer:.1f}"))
    calls = np.median(times[CONTEXTS[0]], axis=0)
    print(", ".join(f"{op} {1e3 * calls[ops == op].sum():.2f}" for op in dict.fromkeys(ops)), "ms")


def prefill(folder: Path) -> None:
    model = fourfold.load(folder, device="cpu", replay="full", prefix_cache=False)
    seconds = generation_seconds(model, np.random.default_rng(0).integers(5, 100_000, PROMPT).tolist(), 1)
    print(f"Prefill of {PROMPT} tokens through every layer: {PROMPT / seconds:.0f} tokens/s.")


def disk(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.deepseek", "--folder", folder, "--capped"], check=True)


def capped(folder: Path) -> None:
    """The limit holds the process's own memory. The checkpoint's pages are the system's to drop, so all are dropped
    before every step, which is the worst that a machine with too little memory could do to them."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    model: Any = fourfold.load(folder, device="cpu")
    backend, shards, steps = model.engine.backend, sorted(folder.glob("*.safetensors")), []
    regions, run = [shard.base.obj for shard in shards_of(model)], backend.run

    def from_disk(*arguments: Any) -> Any:
        for region in regions:
            region.madvise(mmap.MADV_DONTNEED)
        for shard in shards:
            with shard.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start, read = perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        result = run(*arguments)
        steps.append((perf_counter() - start, 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - read)))
        return result

    backend.run = from_disk
    tokens = model.generate([5], max_tokens=3, min_tokens=3, temperature=0).token_ids
    (seconds, read), size = np.median(steps, axis=0), sum(shard.stat().st_size for shard in shards)
    print(
        f"From disk, with {CAP_BYTES / 1e9:.1f} GB of its own memory and a {size / 1e9:.1f} GB checkpoint: "
        f"{len(tokens)} tokens, each reading {read / 1e9:.2f} GB in {seconds:.1f} s. "
        f"At most {peak_memory_mb() * 2**20 / 1e9:.1f} GB was resident, mapped weights included. "
        f"PyTorch was {'' if 'torch' in sys.modules else 'not '}imported."
    )


PARTS = {part.__name__: part for part in (decode, prefill, disk)}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--folder", type=Path, help="where the checkpoint is, or is to be written and kept")
    parser.add_argument("--only", choices=PARTS, nargs="*", default=PARTS)
    parser.add_argument("--capped", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.capped:
        return capped(arguments.folder)
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        write(folder := arguments.folder or Path(temporary))
        for part in arguments.only:
            PARTS[part](folder)


if __name__ == "__main__":
    main()
