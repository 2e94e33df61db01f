"""What a model costs on this machine: its steps are timed, and their work is set against the machine's limits."""

from fourfold.analysis.profiling.measure import profile
from fourfold.analysis.profiling.report import Profile

__all__ = ["Profile", "profile"]
