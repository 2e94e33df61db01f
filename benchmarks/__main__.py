"""Time fourfold beside transformers and the fastest CPU engines, setting up whatever is missing."""

import argparse
import sys
from pathlib import Path

from benchmarks.cases import CASES, PRECISION_BITS
from benchmarks.command import new_parser, read_text
from benchmarks.comparison import compare
from benchmarks.plan import make_plan
from benchmarks.report import write_report
from benchmarks.runner import Runner
from benchmarks.shapes import SHAPES
from benchmarks.tables import render_tables
from benchmarks.text import builtin_prose
from benchmarks.variants import ENGINES
from benchmarks.workspace import DEFAULT_ROOT, SetupError, Workspace
from fourfold.backends.machine import cores


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="80 kB or more of prose (default: Python's language reference)")
    for option, choices in ("--engines", ENGINES), ("--cases", CASES), ("--precisions", PRECISION_BITS):
        add(option, nargs="+", choices=choices, default=list(choices), metavar="NAME", help=", ".join(choices))
    parser.set_defaults(cases=[name for name, case in CASES.items() if case.model not in SHAPES])
    add("--work", type=Path, default=DEFAULT_ROOT, help="for the peers (default: %(default)s)")
    add("--output", type=Path, help="for the results (default: WORK/results)")
    add("--threads", type=int, default=cores(), help="default: %(default)s")
    add("--seconds", type=float, default=1.0, help="to spend repeating each case (default: %(default)s)")
    add("--search", action="store_true", help="try the peers' variants again, not only the remembered winners")
    arguments = parser.parse_args()
    if arguments.threads < 1 or arguments.seconds <= 0:
        parser.error("--threads and --seconds must be positive")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    text = read_text(arguments.text) if arguments.text else builtin_prose()
    workspace = Workspace(arguments.work.resolve())
    runner = Runner(workspace, text, arguments.threads, arguments.seconds)
    cases = [case for case in CASES.values() if case.name in arguments.cases]
    plan = make_plan(cases, arguments.engines, arguments.precisions, runner.history, arguments.search)
    try:
        runner.run(plan, arguments.search)
    except SetupError as error:
        sys.exit(str(error))
    rows = compare(cases, arguments.precisions, runner.history, runner.began)
    output = arguments.output or workspace.root / "results"
    write_report(output, rows, runner, arguments.text.name if arguments.text else "Python's language reference")
    print(render_tables(rows))
    print(f"\nResults are in {output}", *runner.failures, sep="\n", file=sys.stderr)
    return 1 if runner.failures else 0


if __name__ == "__main__":
    sys.exit(main())
