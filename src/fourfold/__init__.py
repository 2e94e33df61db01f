"""One engine for encoder, decoder, encoder-decoder and causal encoder-decoder transformers."""

from importlib import import_module
from typing import TYPE_CHECKING

from fourfold.errors import CheckpointError, Error, InputError, TaskError

if TYPE_CHECKING:
    from fourfold.api import Generation, Label, Model, Ranked, Score, Span, load

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Error",
    "Generation",
    "InputError",
    "Label",
    "Model",
    "Ranked",
    "Score",
    "Span",
    "TaskError",
    "load",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        """Import the engine on first use, so that `fourfold --help` waits for none of it."""
        if name not in __all__:
            raise AttributeError(f"module 'fourfold' has no attribute {name!r}")
        globals()[name] = found = getattr(import_module("fourfold.api"), name)
        return found
