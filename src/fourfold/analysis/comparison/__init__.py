"""`compare`: the architectures that can do a task, trained on one budget and measured side by side."""

from fourfold.analysis.comparison.results import Comparison
from fourfold.analysis.comparison.run import compare

__all__ = ["Comparison", "compare"]
