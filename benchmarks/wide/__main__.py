"""Time each job through each interface, and print a row of milliseconds as each is done."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

from benchmarks.command import new_parser, read_text, table_head, table_row
from benchmarks.text import builtin_prose
from benchmarks.timing import timed
from benchmarks.wide import interfaces
from benchmarks.wide.interfaces import Run
from benchmarks.wide.jobs import JOBS, SIZES
from benchmarks.wide.shapes import source_of
from fourfold.backends.machine import cores
from fourfold.families import open_checkpoint
from fourfold.storage import folder

INTERFACES = {"python": interfaces.python, "cli": interfaces.command_line, "http": interfaces.http}
PRECISIONS = ("int8", "int4", "bfloat16", "float32")


def milliseconds(run: Run, texts: list[str], seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        times.append(timed(run, texts)[0])
    return 1000 * median(times)


def report(names: list[str], way: AbstractContextManager[Run], inputs: list[list[str]], seconds: float) -> None:
    with way as run:
        run(inputs[0])  # which packs the weights and compiles the kernels, the first time
        times = [milliseconds(run, texts, seconds) for texts in inputs]
    print(table_row(*names, *(f"{each:,.1f}" for each in times)), flush=True)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--text", type=Path, help="prose, 100 kB or more; by default Python's language reference")
    parser.add_argument("--jobs", default="", help="a regular expression that a job's name must match")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["int8"])
    parser.add_argument("--through", nargs="+", choices=[*INTERFACES, "transformers"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--seconds", type=float, default=0.3, help="how long each figure is repeated for")
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--work", type=Path, default=folder() / "wide", help="where random checkpoints are kept")
    options = parser.parse_args()
    prose = read_text(options.text) if options.text else builtin_prose()
    through = options.through or [*INTERFACES, "transformers"]

    print(table_head(["Job", "Through", "Precision"], options.sizes))
    for job in (job for job in JOBS if re.search(options.jobs, job.name)):
        source, inputs = source_of(job.model, options.work), [job.texts(prose, size) for size in options.sizes]
        for precision in options.precisions:
            for name in (name for name in INTERFACES if name in through):
                way = INTERFACES[name](job, source, precision, options.threads)
                report([job.name, name, precision], way, inputs, options.seconds)
        if "transformers" in through and not job.in_pieces:
            from benchmarks.wide.baseline import in_transformers

            way = in_transformers(job, source, options.threads, open_checkpoint(source).input_limit)
            report([job.name, "transformers", "float32"], way, inputs, options.seconds)


if __name__ == "__main__":
    main()
