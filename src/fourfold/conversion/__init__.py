"""Turns a decoder into a causal encoder-decoder whose upper layers share one global cache."""

from fourfold.conversion.report import Report
from fourfold.conversion.run import Converted, convert

__all__ = ["Converted", "Report", "convert"]
