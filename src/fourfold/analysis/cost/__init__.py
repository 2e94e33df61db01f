"""What a model costs, worked out from its config: the model is captured with no weights, and each op has a rule."""

from fourfold.analysis.cost.inspection import inspect
from fourfold.analysis.cost.report import Inspection

__all__ = ["Inspection", "inspect"]
