"""What the benchmarks' commands share: their arguments, the files that those name, and Markdown tables."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def new_parser(description: str | None) -> argparse.ArgumentParser:
    spec = sys.modules["__main__"].__spec__
    command = spec and f"python -m {spec.name.removesuffix('.__main__')}"
    return argparse.ArgumentParser(
        command, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Could not read {path} as UTF-8 text: {error}")


def read_rows(path: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
    except ValueError as error:
        sys.exit(f"Could not read {path} as JSON Lines: {error}")


def table_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table_head(words: Sequence[str], figures: Sequence[str] = ()) -> str:
    """The columns of figures follow those of words, and are set to the right."""
    return f"{table_row(*words, *figures)}\n{table_row(*['---'] * len(words), *['--:'] * len(figures))}"
