"""What profiling adds to the time of the work that it watches: `python -m benchmarks.overhead [--seconds N]`.

Watched and plain runs take turns, each going first half of the time. The figure compares their medians.
"""

from collections.abc import Callable
from statistics import median
from time import monotonic_ns, perf_counter

import fourfold
from benchmarks.command import new_parser
from benchmarks.workspace import CHECKPOINTS
from fourfold.analysis.cost.workloads import main_head, positions_read
from fourfold.analysis.profiling import runs
from fourfold.analysis.profiling.conditions import built_in_prompts
from fourfold.analysis.profiling.recorder import recording
from fourfold.engine import Input
from fourfold.engine.requests import Job

_INT8, _REFERENCE = {"precision": "int8"}, {"precision": "float32", "backend": "reference"}
# The model, how it is loaded, and the tokens read and written. The shorter a step is, the more watching it costs.
CASES = {
    "SmolLM2 prefill, 64 tokens": ("smollm", _INT8, 64, 1),
    "SmolLM2 decode": ("smollm", _INT8, 1, 6),
    "t5-small, greedy": ("t5", _INT8, 16, 12),
    "MiniLM, one query": ("minilm", _INT8, 12, 0),
    "t5-small, reference backend": ("t5", _REFERENCE, 8, 3),
}


def times(model: fourfold.Model, length: int, new: int, seconds: float) -> tuple[list[float], list[float]]:
    """The seconds that a profile reports for each run, and those of the same run when nothing watches."""
    prompts, engine, spec = built_in_prompts(model.checkpoint, length, 1), model.engine, model.checkpoint.spec
    head, inputs = main_head(spec), [Input(prompts[0], positions_read(spec, length))]
    options = runs.greedy(model, new, "any") if new else None
    plain_run = engine.backend.run
    with recording(engine.backend, "cpu") as steps:
        watched_run = engine.backend.run

        def plain() -> float:
            engine.backend.run = plain_run
            start = monotonic_ns()
            if options:
                engine.driver.run(Job(engine.program, None, engine.prepare(prompts, options)[0]))
            else:
                engine.forward(head, inputs)
            return monotonic_ns() - start

        def watched() -> float:
            engine.backend.run = watched_run
            run = runs.generate(model, "", prompts, options, steps) if options else runs.forward(model, prompts, steps)
            return run.turns[-1].end - run.start

        found: dict[Callable[[], float], list[float]] = {watched: [], plain: []}
        watched()
        end = perf_counter() + seconds
        while perf_counter() < end:
            for run in (watched, plain, plain, watched):
                found[run].append(run() / 1e9)
    return found[watched], found[plain]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="for each case")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    for title, (name, options, length, new) in CASES.items():
        model = fourfold.load(CHECKPOINTS[name], device="cpu", threads=arguments.threads, prefix_cache=False, **options)
        watched, plain = times(model, length, new, arguments.seconds)
        print(
            f"{title}: {median(watched) / median(plain) - 1:+.1%} of {median(plain) * 1e3:.2f} ms, {len(plain)} pairs"
        )


if __name__ == "__main__":
    main()
