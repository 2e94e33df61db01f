"""Starts each variant in its own process and records what comes back."""

import hashlib
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks import machine
from benchmarks.cases import CASES, Case
from benchmarks.engines.base import Setup
from benchmarks.first_result import READY
from benchmarks.history import History, Measurement
from benchmarks.inputs import Inputs, prepare_inputs
from benchmarks.shapes import SHAPES
from benchmarks.variants import REFERENCE, Variant
from benchmarks.workloads import WORKLOADS
from benchmarks.workspace import SetupError, Workspace, child_environment

Step = dict[str, Any]
TOO_SLOW = "given up as too slow"


class Runner:
    def __init__(self, workspace: Workspace, text: str, threads: int, seconds: float) -> None:
        self.workspace, self.text, self.threads, self.seconds = workspace, text, threads, seconds
        self.began = datetime.now(UTC).isoformat(timespec="seconds")
        self.failures: list[str] = []
        self._inputs: dict[str, Inputs] = {}
        conditions = f"{machine.cpu_name()} {machine.cpu_features()} {threads} {text}"
        self.folder = workspace.root / "history" / hashlib.sha256(conditions.encode()).hexdigest()[:12]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.history = History(self.folder / "history.json")

    def run(self, plan: dict[Variant, list[Case]], search: bool) -> None:
        for model in dict.fromkeys(case.model for cases in plan.values() for case in cases):
            self._inputs[model] = prepare_inputs(self.text, model, self.workspace)
        plan = self._set_up(plan)
        models = dict.fromkeys(case.model for cases in plan.values() for case in cases if not case.starts_a_process)
        missing = [model for model in models if model not in SHAPES and not self._reference(model).exists()]
        self._run_steps(REFERENCE, [self._accuracy_step(REFERENCE, model) for model in missing])
        for variant, cases in plan.items():
            self._run_steps(
                variant, self._steps(variant, [case for case in cases if not case.starts_a_process], search)
            )
            for case in cases:
                if case.starts_a_process:
                    self._record(case, variant, self._time_start(variant, case))

    def _set_up(self, plan: dict[Variant, list[Case]]) -> dict[Variant, list[Case]]:
        """Install and convert before anything is timed, and drop what cannot be set up."""
        ready = set()
        for engine in dict.fromkeys(variant.engine for variant in plan):
            if self._succeeds(self.workspace.python, engine):
                models = dict.fromkeys(case.model for v, cases in plan.items() if v.engine == engine for case in cases)
                ready |= {
                    (engine, model) for model in models if self._succeeds(self.workspace.converted, engine, model)
                }
        return {variant: [c for c in cases if (variant.engine, c.model) in ready] for variant, cases in plan.items()}

    def _succeeds(self, set_up: Callable[..., object], *arguments: str) -> bool:
        try:
            set_up(*arguments)
        except SetupError as error:
            self._fail(str(error))
            return False
        return True

    def _reference(self, model: str) -> Path:
        return self.folder / f"reference-{model}.npy"

    def _setup(self, variant: Variant, model: str) -> dict[str, Any]:
        checkpoint, converted = self.workspace.checkpoint(model), self.workspace.converted(variant.engine, model)
        setup = Setup(
            variant.engine, variant.weights, variant.options, model, str(checkpoint), str(converted), self.threads
        )
        return asdict(setup)

    def _accuracy_step(self, variant: Variant, model: str) -> Step:
        return {"setup": self._setup(variant, model), "reference": str(self._reference(model))}

    def _timing_step(self, variant: Variant, cases: list[Case], search: bool) -> Step:
        earlier = self.history.get(cases[0], variant)
        on_trial = search or earlier is None or not earlier.settled
        rivals = [self.history.rival_seconds(case, variant) for case in cases]
        timing = {
            "cases": [case.name for case in cases],
            "seconds": self.seconds,
            "batch_size": earlier.batch_size if earlier and not on_trial else None,
            # A run that gives two cases can lose in all and still win one, so it gets more time.
            "rival_seconds": len(cases) * max(rivals) if on_trial and variant != REFERENCE and all(rivals) else None,
        }
        return {"setup": self._setup(variant, cases[0].model), "timing": timing}

    def _steps(self, variant: Variant, cases: list[Case], search: bool) -> list[Step]:
        steps = []
        for model in dict.fromkeys(case.model for case in cases):
            for workload in dict.fromkeys(WORKLOADS[case.name] for case in cases if case.model == model):
                steps.append(self._timing_step(variant, [c for c in cases if WORKLOADS[c.name] is workload], search))
            wanted = variant.engine == "fourfold" or variant.name not in self.history.accuracy.get(model, {})
            if wanted and model not in SHAPES:
                steps.append(self._accuracy_step(variant, model))  # a peer's does not change between runs
        return steps

    def _environment(self, variant: Variant) -> dict[str, str]:
        if variant.engine == "fourfold":
            return child_environment()
        threads = "1" if "split" in variant.options else str(self.threads)
        return child_environment(
            OMP_NUM_THREADS=threads,
            MKL_NUM_THREADS=threads,
            OPENBLAS_NUM_THREADS="1",  # NumPy's idle threads would spin beside the engine's
            TOKENIZERS_PARALLELISM="false",
            HF_HUB_OFFLINE="1",
        )

    def _run_steps(self, variant: Variant, steps: list[Step]) -> None:
        """Run the steps in one process; if it dies, blame the step it was on and start another for the rest."""
        log_path = self.workspace.log(variant.name)
        log_path.write_text("")
        while steps:
            interference = machine.Interference(self.threads)
            with tempfile.TemporaryDirectory() as scratch, log_path.open("a") as log:
                job, results = Path(scratch, "job.json"), Path(scratch, "results.jsonl")
                inputs = {model: asdict(its_inputs) for model, its_inputs in self._inputs.items()}
                job.write_text(json.dumps({"steps": steps, "inputs": inputs, "results": str(results)}))
                results.touch()
                command = [self.workspace.python(variant.engine), "-m", "benchmarks.worker", str(job)]
                process = subprocess.run(command, stdout=log, stderr=log, env=self._environment(variant), check=False)
                finished = [json.loads(line) for line in results.read_text().splitlines()]
            for step, result in zip(steps, finished, strict=False):
                self._record_step(variant, step, result)
            if len(finished) < len(steps):
                too_slow = process.returncode == -signal.SIGPROF
                reason = TOO_SLOW if too_slow else f"failed; see {log_path}"
                self._record_death(variant, steps[len(finished)], reason, interference.cores())
            steps = steps[len(finished) + 1 :]

    def _record_step(self, variant: Variant, step: Step, result: dict[str, Any]) -> None:
        self.history.add_versions(variant.engine, result.pop("versions"))
        if "accuracy" in result:
            self.history.add_accuracy(step["setup"]["model"], variant, result["accuracy"])
            return
        for name, samples in result.pop("samples").items():
            self._record(CASES[name], variant, Measurement(samples, **result))

    def _record_death(self, variant: Variant, step: Step, reason: str, busy_cores: float) -> None:
        if "timing" in step:
            for name in step["timing"]["cases"]:
                self._record(CASES[name], variant, Measurement(failure=reason, busy_cores=busy_cores))
            return
        if variant.engine == "fourfold":
            self.history.add_accuracy(step["setup"]["model"], variant, {})  # an earlier figure would mislead
        self._fail(f"{variant.name}, accuracy on {step['setup']['model']}: {reason}")

    def _time_start(self, variant: Variant, case: Case) -> Measurement:
        setup = json.dumps(self._setup(variant, case.model))
        command = [self.workspace.python(variant.engine), "-m", "benchmarks.first_result", setup]
        log_path = self.workspace.log(f"{variant.name} {case.name}")
        durations: list[float] = []
        interference = machine.Interference(self.threads)
        with log_path.open("w") as log:
            # The first start fills the page cache and the engine's own caches, and does not count.
            while sum(durations[1:]) < self.seconds:
                start = perf_counter()
                environment = self._environment(variant)
                with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment, text=True) as child:
                    line = next((line for line in child.stdout or () if line.startswith(READY)), None)
                    durations.append(perf_counter() - start)
                    child.communicate()
                if line is None:
                    return Measurement(failure=f"failed; see {log_path}")
        busy_cores = interference.cores()
        return Measurement(durations[1:], min(durations), busy_cores=busy_cores, peak_mb=float(line.split()[-1]))

    def _record(self, case: Case, variant: Variant, measurement: Measurement) -> None:
        measurement.run = self.began
        self.history.add(case, variant, measurement)
        if measurement.failure not in (None, TOO_SLOW):
            self._fail(f"{variant.name}, {case.name}: {measurement.failure}")
            return
        outcome = measurement.failure or f"{case.in_unit(measurement.median):.4g} {case.unit}"
        print(
            f"{variant.name:<28} {case.name:<16} {outcome}{' (busy)' * measurement.busy}", file=sys.stderr, flush=True
        )

    def _fail(self, message: str) -> None:
        self.failures.append(message)
        print(message, file=sys.stderr, flush=True)
