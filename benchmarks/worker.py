"""The process in which one variant of one engine is timed: `python -m benchmarks.worker JOB`.

It adds a line to the job's results file after each step, so a crash loses only that step.
"""

import gc
import json
import signal
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import accuracy, machine
from benchmarks.engines.base import Engine, Setup, load_engine
from benchmarks.inputs import Inputs
from benchmarks.workloads import WORKLOADS, Run

PACKAGES = {
    "fourfold": ("fourfold", "torch"),
    "transformers": ("transformers", "torch"),
    "openvino": ("openvino", "openvino-genai", "optimum-intel", "nncf"),
    "onnxruntime": ("onnxruntime", "onnxruntime-genai", "optimum-onnx"),
    "ctranslate2": ("ctranslate2",),
    "llamacpp": ("llama-cpp-python",),
}
HUNG_SECONDS = 900  # for one step, loading included
CLEAR_LOSS = 1.4  # times the rival's time: one run is enough
HOPELESS = 3.0  # times the rival's time: the run is not worth finishing


@dataclass(frozen=True)
class Timing:
    """A step that times one workload, which may give several cases."""

    cases: list[str]
    seconds: float  # to spend on repeats
    batch_size: int | None  # None: find the best
    rival_seconds: float | None  # how long a run takes the variant to beat, if this one may be given up


def time_workload(engine: Engine, inputs: Inputs, timing: Timing) -> dict[str, Any]:
    workload = WORKLOADS[timing.cases[0]]
    workload.warm_up(engine, inputs)
    durations: list[float] = []

    def run_once() -> Run:
        if timing.rival_seconds:
            # The signal ends the process even inside native code. It counts CPU time, not time spent waiting.
            signal.setitimer(signal.ITIMER_PROF, (HOPELESS * timing.rival_seconds + 1) * engine.setup.threads)
        start = perf_counter()
        run = workload.run(engine, inputs)
        durations.append(perf_counter() - start)
        signal.setitimer(signal.ITIMER_PROF, 0)
        return run

    def clearly_lost() -> bool:
        return bool(timing.rival_seconds) and min(durations) > max(CLEAR_LOSS * timing.rival_seconds, 0.3)

    interference = machine.Interference(engine.setup.threads)
    sizes = () if engine.batches_itself else workload.batch_sizes
    first_runs: dict[int, Run] = {}
    for size in [timing.batch_size] if timing.batch_size else sizes or [16]:
        engine.batch_size = size
        first_runs[size] = run_once()
        if clearly_lost():
            break
    engine.batch_size = min(first_runs, key=lambda size: first_runs[size][timing.cases[0]])
    runs, repeats_start = [first_runs[engine.batch_size]], perf_counter()
    if not clearly_lost() and min(durations) < 2 * timing.seconds:
        while perf_counter() - repeats_start < timing.seconds:
            runs.append(run_once())
        runs = runs[1:] if len(runs) > 2 else runs  # the first met new shapes; drop it where that can be afforded
    return {
        "samples": {case: [run[case] for run in runs] for case in timing.cases},
        "run_seconds": min(durations),
        "batch_size": engine.batch_size if sizes else None,
        "busy_cores": interference.cores(),
    }


def check_accuracy(engine: Engine, inputs: Inputs, reference: Path) -> dict[str, Any]:
    output = accuracy.probe(engine, inputs)
    if output is None:
        return {"accuracy": {}}
    if (engine.setup.engine, engine.setup.weights) == ("transformers", "float32"):
        np.save(reference, output)
    return {"accuracy": accuracy.compare(engine.setup.model, output, np.load(reference))}


def versions(engine: str) -> dict[str, str]:
    found = {}
    for package in PACKAGES[engine]:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"  # run from a source folder
    return found


def main(job_path: Path) -> None:
    job = json.loads(job_path.read_text())
    engine = None
    for step in job["steps"]:
        signal.alarm(HUNG_SECONDS)
        setup, inputs = Setup(**step["setup"]), Inputs(**job["inputs"][step["setup"]["model"]])
        if engine is None or engine.setup != setup:
            engine = None  # release one model's memory and threads before loading the next
            gc.collect()
            engine = load_engine(setup)
        if "timing" in step:
            result = time_workload(engine, inputs, Timing(**step["timing"]))
        else:
            result = check_accuracy(engine, inputs, Path(step["reference"]))
        with open(job["results"], "a") as results:
            print(json.dumps(result | {"versions": versions(setup.engine)}), file=results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
