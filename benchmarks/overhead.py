"""What profiling adds to the time of the work that it watches: `python -m benchmarks.overhead [--seconds N]`.

Watched and plain runs take turns, each going first half of the time. The figure is the median of the pairs' ratios.
"""

import argparse
import os
from collections.abc import Callable
from statistics import median, quantiles
from time import perf_counter

import fourfold
from fourfold.analysis.cost.workloads import main_head, positions_read
from fourfold.analysis.profiling import runs
from fourfold.analysis.profiling.conditions import built_in_prompts
from fourfold.analysis.profiling.recorder import recording
from fourfold.engine import Input

_SMOL, _T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
_INT8, _REFERENCE = {"precision": "int8"}, {"precision": "float32", "backend": "reference"}
# The model, how it is loaded, and the tokens read and written. The shorter a step is, the more watching it costs.
CASES = {
    "SmolLM2 prefill, 128 tokens": (_SMOL, _INT8, 128, 1),
    "SmolLM2 decode": (_SMOL, _INT8, 1, 12),
    "t5-small, greedy": (_T5, _INT8, 16, 24),
    "MiniLM, one query": ("sentence-transformers/all-MiniLM-L6-v2", _INT8, 12, 0),
    "t5-small, reference backend": (_T5, _REFERENCE, 16, 4),
}


def ratios(model: fourfold.Model, length: int, new: int, seconds: float) -> list[float]:
    prompts, engine, spec = built_in_prompts(model.checkpoint, length, 1), model.engine, model.checkpoint.spec

    def plain() -> None:
        if new:
            engine.generate(prompts, runs.greedy(model, new, os.urandom(8).hex()))
        else:
            engine.forward(main_head(spec), [Input(prompts[0], positions_read(spec, length))])

    def timed(work: Callable[[], object]) -> float:
        start = perf_counter()
        work()
        return perf_counter() - start

    def without() -> float:
        plain()
        return timed(plain)

    def watched() -> float:
        with recording(engine.backend, "cpu") as steps:

            def work() -> object:
                if new:
                    return runs.generate(model, "", prompts, runs.greedy(model, new, os.urandom(8).hex()), steps)
                return runs.forward(model, prompts, steps)

            work()  # as a profile's first run is not timed
            return timed(work)

    found: list[float] = []
    end = perf_counter() + seconds
    while perf_counter() < end or len(found) < 4:
        times = {run: run() for run in ((watched, without) if len(found) % 2 else (without, watched))}
        found.append(times[watched] / times[without])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="for each case")
    seconds = parser.parse_args().seconds
    for title, (source, options, length, new) in CASES.items():
        found = ratios(fourfold.load(source, device="cpu", **options), length, new, seconds)
        low, _, high = (each - 1 for each in quantiles(found))
        print(
            f"{title}: {median(found) - 1:+.1%} (quartiles {low:+.1%} to {high:+.1%}, {len(found)} pairs)", flush=True
        )


if __name__ == "__main__":
    main()
