"""Training and fine-tuning, on the same model definition that serves."""

from fourfold.training.history import Progress, Trained, Validation
from fourfold.training.options import Options
from fourfold.training.run import train

__all__ = ["Options", "Progress", "Trained", "Validation", "train"]
