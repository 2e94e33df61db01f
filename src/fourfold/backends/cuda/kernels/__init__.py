"""Triton forms of the model's ops. Each takes the `Pass`, the dtype to write, and then its op's arguments.

Triton reads a kernel's annotations as instructions, so only its compile-time parameters have them.
"""

from collections.abc import Callable
from typing import Any

from fourfold.backends.cuda.kernels import attention, cache, linear, rows

KERNELS: dict[str, Callable[..., Any]] = {
    "attend": attention.attend,
    "attend_disentangled": attention.attend_disentangled,
    "columns": rows.columns,
    "linear": linear.linear,
    "lookup": rows.lookup,
    "merge": attention.merge,
    "normalize": rows.normalize,
    "pool": rows.pool,
    "rotate": cache.rotate,
    "rotation": rows.rotation,
    "select": rows.select,
    "store": cache.store,
}
