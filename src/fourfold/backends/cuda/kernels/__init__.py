"""Triton forms of the model's ops. Each takes the `Pass`, the dtype to write, and then its op's arguments.

Triton reads a kernel's annotations as instructions, so only its compile-time parameters have them.
"""

from collections.abc import Callable
from typing import Any

from fourfold.backends.cuda.kernels import attention, cache, linear, mechanisms, merging, rotary, rows, sparse, stored

_FORMS: list[Callable[..., Any]] = [
    *(attention.attend, attention.attend_disentangled, cache.store, linear.linear, merging.blend, merging.merge),
    *(mechanisms.correct_streams, mechanisms.map_heads, mechanisms.mix_streams, mechanisms.rescale),
    *(mechanisms.sparse_gate, mechanisms.stream_weights, rotary.rotate, rotary.rotate_pairs),
    *(rows.columns, rows.lookup, rows.lookup_or_first, rows.normalize, rows.pool, rows.rotation, rows.select),
    *(sparse.attend_sparse, sparse.store_entries, stored.clamped_gate, stored.experts, stored.project),
]
KERNELS = {form.__name__: form for form in _FORMS}
