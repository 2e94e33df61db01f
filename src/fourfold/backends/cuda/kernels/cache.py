# mypy: allow-untyped-defs
"""Writing keys and values to their pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.kernels import packed
from fourfold.backends.cuda.kernels.rotary import move_heads, pairs_of
from fourfold.backends.cuda.launch import await_inputs, launch, program
from fourfold.backends.cuda.step import PAGE, Pass, destination
from fourfold.batch import Rows
from fourfold.spec import Keys


def store(
    step: Pass,
    dtype: torch.dtype,
    k: Tensor,
    v: Tensor,
    owner: str,
    keys: Keys,
    rows: Rows,
    rotation: Tensor | None = None,
) -> None:
    where, pools = (step.places(rows), step.paging(owner)), step.store(owner).tensors[owner]
    if owner in step.store(owner).packed:
        packed.write(step, k, keys.key_dim, pools[0], *where, rotation)
        packed.write(step, v, keys.value_dim, pools[1], *where)
        return
    sizes = keys.heads, keys.key_dim, keys.value_dim, pairs_of(rotation)
    launch(_store, (len(k), 2), k, v, rotation, *where, *pools, k.stride(0), v.stride(0), *sizes)


@triton.jit
def _store(
    k,
    v,
    rotation,
    places,
    paging,
    key_pages,
    value_pages,
    k_stride,
    v_stride,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
):
    await_inputs()
    row = program(0)
    position, page, fresh = destination(places, paging, row, row >= 0)
    slot = page * PAGE + position % PAGE
    if fresh:
        if tl.program_id(1) == 0:
            move_heads(k + row * k_stride, key_pages + slot * HEADS * KEY_DIM, rotation, row, HEADS, KEY_DIM, PAIRS)
        else:
            move_heads(v + row * v_stride, value_pages + slot * HEADS * VALUE_DIM, None, row, HEADS, VALUE_DIM, 0)
