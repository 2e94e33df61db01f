"""The mechanisms of Gemma 3n and Gemma 4. Importing them registers their modules."""

from fourfold.model.gemma import altup, layers, mixture

__all__ = ["altup", "layers", "mixture"]
