"""One engine for encoder, decoder, encoder-decoder and causal encoder-decoder transformers."""

from importlib import import_module
from typing import TYPE_CHECKING

from fourfold.errors import CheckpointError, Error, InputError, TaskError, TrainingError

if TYPE_CHECKING:
    from fourfold.analysis.check import check
    from fourfold.analysis.comparison import Comparison, compare
    from fourfold.analysis.cost import Inspection, inspect
    from fourfold.analysis.profiling import Profile, profile
    from fourfold.api import Generation, Label, Model, Ranked, Score, Span, load
    from fourfold.conversion import convert
    from fourfold.tasks.attention import Attention
    from fourfold.training import train

__version__ = "0.3.0"

__all__ = [
    "Attention",
    "CheckpointError",
    "Comparison",
    "Error",
    "Generation",
    "InputError",
    "Inspection",
    "Label",
    "Model",
    "Profile",
    "Ranked",
    "Score",
    "Span",
    "TaskError",
    "TrainingError",
    "check",
    "compare",
    "convert",
    "inspect",
    "load",
    "profile",
    "train",
]
_HOMES = {"train": "training", "check": "analysis.check", "convert": "conversion", "Attention": "tasks.attention"}
_HOMES |= dict.fromkeys(("compare", "Comparison"), "analysis.comparison")
_HOMES |= dict.fromkeys(("inspect", "Inspection"), "analysis.cost")
_HOMES |= dict.fromkeys(("profile", "Profile"), "analysis.profiling")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        """Import the engine on first use, so that `fourfold --help` waits for none of it."""
        if name not in __all__:
            raise AttributeError(f"module 'fourfold' has no attribute {name!r}")
        module = import_module(f"fourfold.{_HOMES.get(name, 'api')}")
        globals()[name] = found = getattr(module, name)
        return found
