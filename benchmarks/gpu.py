"""Times fourfold on an NVIDIA GPU, beside the memory's bandwidth and beside transformers.

    python -m benchmarks.gpu [WORD ...] [--output FILE]

Each entrant has a process. Those of one contest, which is their name's first word, load and compile together. They
are then timed one at a time, from token ids in Python lists to results on the host. Only those whose names hold one of
the words are run.
"""

import json
import math
import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from benchmarks import gpu_models
from benchmarks.command import new_parser
from fourfold.batch import PAGE_TOKENS
from fourfold.model import Transformer

PROMPT, NEW_TOKENS = 128, 256
SOURCE, TARGET, BEAMS = 64, 64, 4
TEXTS, BATCH, SORTED_BATCH = 2048, 32, 128
DEPTHS, DEEP_TOKENS = (32_000, 128_000), 64
VOCABULARY, LONGEST_TEXT, COPIED_FLOATS = 30_000, 512, 2**29
WEIGHT_BITS = {"bfloat16": (16, 16), "int8": (8.5, 8.5), "int4": (4.5, 8.5)}  # with their scales: layers, head

Figures = dict[str, float]
Case = Callable[[], Figures]  # does the work once, and measures it


def ids(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(5, VOCABULARY, count).tolist()


def texts() -> list[list[int]]:
    """Lengths as in a corpus of passages: log-normal about 100 tokens, from 8 to 512."""
    lengths = np.random.default_rng(0).lognormal(math.log(100), 0.8, TEXTS).clip(8, LONGEST_TEXT).astype(int)
    return [ids(length, seed) for seed, length in enumerate(lengths)]


def batches(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def timed(work: Callable[[], object]) -> Figures:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return {"ms": 1e3 * (time.perf_counter() - start)}


def traced(model: Any, work: Callable[[], object], decoded: int = 0, note_cache: bool = False) -> Figures:
    """Also the time spent in the backend. With `decoded`, that many last steps are timed apart from the prompt."""
    backend, ends, inside, held = model.engine.backend, [], [], []

    def run(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = type(backend).run(backend, *arguments)
        ends.append(time.perf_counter())
        inside.append(ends[-1] - start)
        held.append(model.engine.usage().cache_bytes if note_cache else 0)
        return result

    backend.run = run
    figures = timed(work) | {"backend ms": 1e3 * sum(inside)}
    if decoded:
        decoding = 1e3 * (ends[-1] - ends[-1 - decoded])
        figures |= {"first token ms": figures["ms"] - decoding, "ms per token": decoding / decoded}
    return figures | ({"cache MB": held[-1] / 1e6, "peak cache MB": max(held) / 1e6} if note_cache else {})


@triton.jit
def _read(source, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(source + block * BLOCK + tl.arange(0, BLOCK), eviction_policy="evict_first")))


def bandwidth() -> dict[str, Case]:
    source, target = (torch.rand(COPIED_FLOATS, device=gpu_models.DEVICE) for _ in range(2))

    def rate(work: Callable[[], object], moved: int) -> Figures:
        return {"GB/s": 20 * moved / timed(lambda: [work() for _ in range(20)])["ms"] / 1e6}

    return {
        "copy": partial(rate, partial(target.copy_, source), 2 * source.nbytes),
        "read": partial(rate, partial(_read[(len(source) // 4096,)], source, target, 4096), source.nbytes),
    }


def our_decoder(name: str, precision: str, batch_sizes: tuple[int, ...], backend: str = "triton") -> dict[str, Case]:
    model = gpu_models.ours(name, precision, backend=backend)
    # A token reads every matrix once, and on average the cache of the prompt and of half the answer.
    shapes = Transformer.unallocated(model.checkpoint.spec).shapes()
    in_layers = sum(math.prod(shape) for key, shape in shapes.items() if ".layers." in key)
    layer_bits, head_bits = WEIGHT_BITS[precision]
    moved = (in_layers * layer_bits + math.prod(shapes["tokens"]) * head_bits) / 8
    moved += model.engine.backend.pages.page_bytes / PAGE_TOKENS * (PROMPT + NEW_TOKENS / 2)

    def decode(batch: int) -> Figures:
        prompts = [ids(PROMPT, seed) for seed in range(batch)]
        figures = traced(model, lambda: model.generate(prompts, max_tokens=NEW_TOKENS), NEW_TOKENS - 1)
        return figures | ({"GB/s": moved / figures["ms per token"] / 1e6} if batch == 1 else {})

    return {f"batch {batch}": partial(decode, batch) for batch in batch_sizes}


def their_decoder(compiled: bool) -> dict[str, Case]:
    """With a static cache, `generate` compiles its decoding step and replays it as a CUDA graph."""
    model = gpu_models.theirs("1b")
    options = {"max_new_tokens": NEW_TOKENS} | ({"cache_implementation": "static"} if compiled else {})
    return {"batch 1": partial(timed, partial(their_generate, model, [ids(PROMPT)], **options))}


def their_generate(model: Any, prompts: list[list[int]], **options: Any) -> None:
    inputs = torch.tensor(prompts, device=gpu_models.DEVICE)
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, **options).tolist()
    assert len(output[0]) > options["max_new_tokens"]


def sources() -> dict[str, list[list[int]]]:
    return {f"batch {batch}": [ids(SOURCE, seed) for seed in range(batch)] for batch in (1, 16)}


def our_t5() -> dict[str, Case]:
    model = gpu_models.ours("t5")
    generate = partial(model.generate, max_tokens=TARGET, min_tokens=TARGET, beams=BEAMS)
    return {case: partial(traced, model, partial(generate, prompts)) for case, prompts in sources().items()}


def their_t5(mode: str | None, only: str | None = None) -> dict[str, Case]:
    model = gpu_models.theirs("t5")
    options: dict[str, Any] = {"max_new_tokens": TARGET, "min_new_tokens": TARGET, "num_beams": BEAMS}
    if mode:  # beam search does not compile by itself
        model.forward = torch.compile(model.forward, mode=mode)
        options["cache_implementation"] = "static"
    return {
        case: partial(timed, partial(their_generate, model, prompts, **options))
        for case, prompts in sources().items()
        if only in (None, case)
    }


def our_bert() -> dict[str, Case]:
    model, items = gpu_models.ours("bert"), texts()
    return {
        "as they come": partial(traced, model, lambda: [model.embed(batch) for batch in batches(items, BATCH)]),
        "all at once": partial(traced, model, partial(model.embed, items)),
    }


def their_bert(mode: str | None) -> dict[str, Case]:
    model, items = gpu_models.theirs("bert"), texts()
    multiple = 32 if mode == "reduce-overhead" else 8  # each length is a graph of its own

    def pooled(tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = model(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
        return (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)

    forward = torch.compile(pooled, mode=mode, dynamic=True) if mode else pooled

    @torch.inference_mode()
    def embed(batch: list[list[int]]) -> torch.Tensor:
        padded = np.zeros((len(batch), math.ceil(max(map(len, batch)) / multiple) * multiple), np.int64)
        for row, item in zip(padded, batch, strict=True):
            row[: len(item)] = item
        tokens = torch.from_numpy(padded).pin_memory().to("cuda", non_blocking=True)
        return forward(tokens, (tokens != 0).long()).clone()

    def by_length() -> torch.Tensor:
        return torch.cat([embed(batch) for batch in batches(sorted(items, key=len), SORTED_BATCH)]).cpu()

    return {
        "as they come": partial(timed, lambda: [embed(batch).cpu() for batch in batches(items, BATCH)]),
        "all at once": partial(timed, by_length),
    }


def long_context(name: str, kv: str) -> dict[str, Case]:
    """The cache is that of both pools, as the engine counts it: at the last token, and at its largest."""
    model = gpu_models.ours(name, kv=kv)
    parameters = sum(map(math.prod, Transformer.unallocated(model.checkpoint.spec).shapes().values()))

    def continued(prompt: list[int]) -> Figures:
        figures = traced(model, lambda: model.generate(prompt, max_tokens=DEEP_TOKENS + 1), DEEP_TOKENS, True)
        return figures | {"M parameters": parameters / 1e6}

    return {f"{length} tokens": partial(continued, ids(length)) for length in DEPTHS}


ENTRANTS: dict[str, Callable[[], dict[str, Case]]] = {
    "memory": bandwidth,
    **{f"8b fourfold {p}": partial(our_decoder, "8b", p, (1, 16)) for p in ("bfloat16", "int8", "int4")},
    "1b fourfold": partial(our_decoder, "1b", "bfloat16", (1,)),
    "1b fourfold in plain PyTorch": partial(our_decoder, "1b", "bfloat16", (1,), "native"),
    "1b transformers eager": partial(their_decoder, False),
    "1b transformers compiled": partial(their_decoder, True),
    "t5 fourfold": our_t5,
    "t5 transformers eager": partial(their_t5, None),
    **{f"t5 transformers compiled, {case}": partial(their_t5, "default", case) for case in sources()},
    **{f"t5 transformers graphs, {case}": partial(their_t5, "reduce-overhead", case) for case in sources()},
    "bert fourfold": our_bert,
    "bert transformers eager": partial(their_bert, None),
    "bert transformers compiled": partial(their_bert, "default"),
    "bert transformers graphs": partial(their_bert, "reduce-overhead"),
    "long fourfold decoder": partial(long_context, "1b", "bfloat16"),
    **{f"long fourfold ced {kv}": partial(long_context, "ced", kv) for kv in ("bfloat16", "fp8", "fp4")},
}


def repeated(case: Case, most: int, seconds: float) -> list[Figures]:
    start, runs = time.monotonic(), [case()]
    while len(runs) < most and time.monotonic() - start < seconds:
        runs.append(case())
    return runs


def enter(name: str, parent: Connection) -> None:
    try:
        torch.set_num_threads(1)
        cases = ENTRANTS[name]()
        for _ in range(1 if name.startswith("long") else 3):  # compiling, then recording graphs
            for case in cases.values():
                case()
        parent.send(None)
        parent.recv()
        results = {}
        for label, case in cases.items():
            runs = repeated(case, 5, 2.0)
            results[label] = {key: statistics.median(run[key] for run in runs) for key in runs[0]} | {"runs": len(runs)}
        parent.send(results)
    except Exception:
        parent.send(traceback.format_exc(-6))


def contest(names: Iterable[str], patience: float) -> Iterator[tuple[str, dict[str, Figures] | str]]:
    """Each entrant's figures by case, or why it has none."""
    context, deadline, entrants, failures = multiprocessing.get_context("fork"), time.monotonic() + patience, {}, {}
    for name in names:
        pipe, childs = context.Pipe()
        entrants[name] = context.Process(target=enter, args=(name, childs)), pipe
        entrants[name][0].start()
        childs.close()
    for name, (process, pipe) in entrants.items():
        ready = pipe.poll(max(0, deadline - time.monotonic()))
        failures[name] = answer(pipe) if ready else f"not ready in {patience:.0f} s"
        if failures[name]:
            process.kill()
    for name, (process, pipe) in entrants.items():
        if not failures[name]:
            pipe.send(None)
        yield name, failures[name] or answer(pipe)
        process.kill()
        process.join()


def answer(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return "its process died"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    parser.add_argument("--patience", type=float, default=900, help="seconds to wait for a contest to compile")
    arguments = parser.parse_args()
    if not torch.cuda.device_count():  # which, unlike most questions about a GPU, leaves forking safe
        parser.error("PyTorch sees no NVIDIA GPU.")
    chosen, results = (name for name in ENTRANTS if any(word in name for word in arguments.words or [""])), {}
    for _, names in groupby(chosen, lambda name: name.split()[0]):
        for name, found in contest(names, arguments.patience):
            results[name] = found
            for case, figures in found.items() if isinstance(found, dict) else [(found, {})]:
                listed = ", ".join(f"{value:.5g} {key}" for key, value in figures.items())
                print(f"{name} | {case} | {listed}", flush=True)
            if arguments.output:
                arguments.output.write_text(json.dumps(results, indent=1))
    versions = f"torch {torch.__version__}, transformers {gpu_models.transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")


if __name__ == "__main__":
    main()
