"""Turns each step of a plan into calls of kernels. Importing a module registers the ops that it lowers."""

from fourfold.backends.cpu.lowering import attention, basic, linear  # noqa: F401
from fourfold.backends.cpu.lowering.core import Call, Fallback, Lowering, PassingPages, Pointers, View

__all__ = ["Call", "Fallback", "Lowering", "PassingPages", "Pointers", "View"]
