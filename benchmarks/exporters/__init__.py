"""Turn a Hugging Face checkpoint into each peer's own format.

Each module runs inside a peer's environment as `python -m benchmarks.exporters.NAME MODEL SOURCE TARGET`
and writes one entry under TARGET for each weight format.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.shapes import DECODERS

OPTIMUM_TASKS = {
    "minilm": "feature-extraction",
    "bert": "feature-extraction",
    "distilbert": "text-classification",
    **dict.fromkeys(DECODERS, "text-generation-with-past"),
    "t5": "text2text-generation-with-past",
    "bart": "text2text-generation-with-past",
}
ENCODERS = ("minilm", "bert", "distilbert")


def run_from_command_line(export: Callable[[str, Path, Path], None]) -> None:
    model, source, target = sys.argv[1:]
    Path(target).mkdir(parents=True, exist_ok=True)
    export(model, Path(source), Path(target))
