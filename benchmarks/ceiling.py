"""How near fourfold's int8 kernels come to this machine's limits: `python -m benchmarks.ceiling [--text FILE]`.

A model step can take no less than the longer of two times: its multiplications at the instructions' peak rates, and
one read of its weights and cache at the bandwidth measured for that many bytes. Nothing else is counted.
"""

from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.cases import CASES
from benchmarks.command import new_parser, read_text
from benchmarks.engines.base import Setup, load_engine
from benchmarks.inputs import prepare_inputs
from benchmarks.text import builtin_prose
from benchmarks.timing import timed
from benchmarks.workloads import DECODE_STEPS, WORKLOADS
from benchmarks.workspace import DEFAULT_ROOT, Workspace
from fourfold.analysis.cost.blueprint import Config
from fourfold.analysis.cost.meter import Meter
from fourfold.analysis.profiling.phases import costs_of, limits_of
from fourfold.analysis.profiling.recorder import recording
from fourfold.backends.cpu import limits
from fourfold.backends.machine import cores

THREADS = cores()
TIMED = [name for name, case in CASES.items() if case.int8_target]


def share_of_ceiling(name: str, workspace: Workspace, text: str) -> float:
    case = CASES[name]
    folder = str(workspace.checkpoint(case.model))
    engine: Any = load_engine(Setup("fourfold", "int8", (), case.model, folder, folder, THREADS))
    model, inputs, workload = engine.model, prepare_inputs(text, case.model, workspace), WORKLOADS[name]
    with recording(model.engine.backend, "cpu") as steps:
        workload.run(engine, inputs)
    items = {"prefill_4096": len(inputs.token_ids), "decode_deep": DECODE_STEPS}.get(name)
    if items:  # these two share a run: one is its steps of many tokens, the other the rest
        steps = [ran for ran in steps if (len(ran.batch.tokens) > 1) == (name == "prefill_4096")]
    times, began = [], perf_counter()
    while perf_counter() - began < 1:
        seconds, per_item = timed(workload.run, engine, inputs)
        times.append(per_item[name] * items if items else seconds)
    meter = Meter(Config.of(model.checkpoint), model.settings)
    return limits_of(costs_of(steps, meter), median(times), meter).ceiling_share


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--cases", nargs="+", choices=TIMED, default=TIMED, metavar="NAME", help=", ".join(TIMED))
    parser.add_argument("--work", type=Path, default=DEFAULT_ROOT)
    arguments = parser.parse_args()
    text = read_text(arguments.text) if arguments.text else builtin_prose()
    for precision in ("float32", "int8"):
        print(f"{precision}: {limits.flops_per_second(precision, THREADS) / 1e9:.0f} GOP/s")
    for megabytes in (8, 32, 128):
        print(f"Reading {megabytes} MB: {limits.bytes_per_second(megabytes * 2**20, THREADS) / 1e9:.0f} GB/s")
    for name in arguments.cases:
        print(f"{CASES[name].title}: {share_of_ceiling(name, Workspace(arguments.work), text):.0%}", flush=True)


if __name__ == "__main__":
    main()
