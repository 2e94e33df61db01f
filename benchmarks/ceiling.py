"""How near fourfold's int8 kernels come to this machine's limits: `python -m benchmarks.ceiling [--text FILE]`.

A model step can take no less than the longer of two times: its multiplications at the instructions' peak rates, and
one read of its weights and cache at the bandwidth measured for that many bytes. Nothing else is counted.
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import machine
from benchmarks.cases import CASES
from benchmarks.engines.base import Setup, load_engine
from benchmarks.inputs import prepare_inputs
from benchmarks.text import builtin_prose
from benchmarks.workloads import DECODE_STEPS, WORKLOADS
from benchmarks.workspace import DEFAULT_ROOT, Workspace
from fourfold.backends.cpu import compiler, target
from fourfold.backends.cpu.kernels.dots import Int8, dot_for
from fourfold.backends.cpu.kernels.step import STEP_WORDS, Bytes, Thread, kernel
from fourfold.backends.cpu.language import I8, I32, Value, Variable, current, loop, pinned, zeros
from fourfold.backends.cpu.memory import allocate
from fourfold.backends.cpu.team import team
from fourfold.backends.plan import Plan
from fourfold.batch import Batch

THREADS = machine.usable_cores()
SUMS, REPEATS, STREAMS = 12, 200_000, 4


@kernel
def multiply(thread: Thread, data: Bytes, size: Value, *, precision: Any) -> None:
    dot = dot_for(precision, current.target)
    for _ in thread.share(thread.threads):
        totals, x, w = dot.sums(1, SUMS)[0], Variable(dot.inputs(data)), dot.weights(data, 0)
        for _ in loop(REPEATS):
            for total in totals:
                x.set(pinned(x))  # so that no product is known to repeat
                if isinstance(dot, Int8) and dot.narrow:  # the products alone, as if adding them up were free
                    pinned(dot.pair_products(x, w))
                else:
                    total.set(pinned(dot.accumulate(total, x, w)))


@kernel
def read(thread: Thread, data: Bytes, size: Value) -> None:
    share = size // thread.threads // STREAMS
    for task in thread.share(thread.threads):
        total = Variable(zeros(I32, 4))
        for offset in loop(0, share, 64):
            for stream in range(STREAMS):
                line = data.view(I8) + (task * STREAMS + stream) * share + offset
                (line + 512).prefetch()
                total += line.view(I32).load(4)
        pinned(total)


def _best_seconds(function: Any, size: int, **options: Any) -> float:
    data, step = allocate(size), np.zeros(STEP_WORDS, np.int64)
    data[:] = 60
    step[:3] = compiler.address(function, target.host(), **options), data.ctypes.data, size
    times: list[float] = []
    while sum(times) < 0.5:
        start = perf_counter()
        team(target.host(), THREADS).run(step.ctypes.data, 1, 0, 0, 4096)
        times.append(perf_counter() - start)
    return min(times)


@cache
def multiplications_per_second(precision: Any) -> float:
    dot = dot_for(precision, target.host())
    count = THREADS * REPEATS * SUMS * dot.lanes * dot.depth / dot.parts
    return count / _best_seconds(multiply, 4096, precision=precision)


@cache
def bytes_per_second(megabytes: int) -> float:
    return megabytes * 2**20 / _best_seconds(read, megabytes * 2**20)


def least_seconds(plan: Plan, batch: Batch, kv: str) -> float:
    products = attention = size = 0
    for step in plan:
        given = step.arguments
        if step.op == "linear":
            weights = given["x"].width * given["weight"].shape[0]
            rows = sum(batch.lengths(given["x"].rows))
            products, size = products + rows * weights, size + weights * bool(rows)
        elif step.op == "attend":
            keys, seen = given["keys"], set()
            dims = keys.key_dim + keys.value_dim
            for span, start, count in zip(batch.spans, batch.starts(given["rows"]), batch.lengths(given["rows"])):  # noqa: B905
                length = span.source_length if given["cross"] else span.stop
                pairs = sum(len(given["visibility"].keys(query, length)) for query in range(start, start + count))
                attention += pairs * given["q"].width // keys.key_dim * dims
                seen |= set(span.source_pages if given["cross"] else span.pages[: span.start // 16]) if count else set()
            size += len(seen) * 16 * keys.heads * dims * 2
    computing = products / multiplications_per_second("int8") + attention / multiplications_per_second(kv)
    return max(computing, size / bytes_per_second(min(256, 2 ** size.bit_length() // 2**21 + 1)))


def share_of_ceiling(name: str, workspace: Workspace, text: str) -> float:
    case = CASES[name]
    folder = str(workspace.checkpoint(case.model))
    engine: Any = load_engine(Setup("fourfold", "int8", (), case.model, folder, folder, THREADS))
    backend, inputs, workload = (
        engine.model.engine.backend,
        prepare_inputs(text, case.model, workspace),
        WORKLOADS[name],
    )
    steps: list[tuple[str, Batch]] = []
    run = backend.run

    def recorded(program: str, batch: Batch, adapter: None) -> Any:
        steps.append(
            (
                program,
                Batch(
                    [
                        replace(span, pages=list(span.pages), source_pages=list(span.source_pages))
                        for span in batch.spans
                    ]
                ),
            )
        )
        return run(program, batch, adapter)

    backend.run = recorded
    workload.run(engine, inputs)
    backend.run = run
    # The two cases of the long prompt share a run: one is its steps of many tokens, the other the rest.
    steps = [
        step
        for step in steps
        if name not in ("prefill_4096", "decode_deep") or (len(step[1].tokens) > 1) == (name == "prefill_4096")
    ]
    plans = {program: backend.bundle.plan(program) for program, _ in steps}
    least = sum(least_seconds(plans[program], batch, engine.model.settings.kv) for program, batch in steps)
    times, began = [], perf_counter()
    while perf_counter() - began < 1:
        start = perf_counter()
        per_item = workload.run(engine, inputs)[name]
        items = {"prefill_4096": len(inputs.token_ids), "decode_deep": DECODE_STEPS}.get(name)
        times.append(per_item * items if items else perf_counter() - start)
    return least / median(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ceiling", description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--work", type=Path, default=DEFAULT_ROOT)
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else builtin_prose()
    for precision in ("float32", "int8"):
        print(f"{precision}: {2 * multiplications_per_second(precision) / 1e9:.0f} GOP/s")
    for megabytes in (9, 33, 129):
        print(f"Reading {megabytes} MB: {bytes_per_second(megabytes) / 1e9:.0f} GB/s")
    for case in CASES.values():
        if case.int8_target:
            print(f"{case.title}: {share_of_ceiling(case.name, Workspace(arguments.work), text):.0%}", flush=True)


if __name__ == "__main__":
    main()
