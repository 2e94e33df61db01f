"""Load a model, compute one result and print the peak memory. The parent times this process from outside."""

import json
import sys

from benchmarks import machine
from benchmarks.engines.base import Search, Setup, load_engine
from benchmarks.inputs import QUERY, SENTENCE

READY = "first result, peak MB:"


def main(setup: Setup) -> None:
    engine = load_engine(setup)
    if setup.model == "minilm":
        engine.embed([QUERY])
    elif setup.model == "smollm":
        engine.first_token(QUERY)
    else:
        engine.translate([SENTENCE], Search())
    print(READY, machine.peak_memory_mb(), flush=True)


if __name__ == "__main__":
    main(Setup(**json.loads(sys.argv[1])))
