# mypy: allow-untyped-defs
"""Rotating keys, and writing them to their pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fourfold.backends.cuda.launch import await_inputs, launch, program
from fourfold.backends.cuda.step import NO_SLOT, Pass
from fourfold.spec import Keys


def pairs_of(rotation: Tensor | None) -> int:
    return 0 if rotation is None else rotation.shape[1] // 2


@triton.jit
def load_rotated(heads, channel, inside, rotation, row, PAIRS: tl.constexpr):
    """Channels of the heads that start at those pointers, turned by a row of `rotation` if there is one."""
    x = tl.load(heads + channel, inside, 0.0)
    if PAIRS:
        turns = inside & (channel < 2 * PAIRS)
        partner = tl.load(heads + (channel + PAIRS) % (2 * PAIRS), turns, 0.0).to(tl.float32)
        angle = rotation + row * (2 * PAIRS) + channel % PAIRS
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + PAIRS, turns, 0.0)
        x = x.to(tl.float32) * cos + partner * tl.where(channel < PAIRS, -sin, sin)
    return x


@triton.jit
def _move_heads(source, target, rotation, row, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    channel = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    inside = (head < HEADS) & (channel < DIM)
    x = load_rotated(source + head * DIM, channel, inside, rotation, row, PAIRS)
    tl.store(target + head * DIM + channel, x, inside)


def rotate(step: Pass, dtype: torch.dtype, x: Tensor, rotation: Tensor, head_dim: int) -> Tensor:
    rows, width = x.shape
    out = step.empty(rows, width, dtype)
    launch(_rotate, (rows,), x, rotation, out, x.stride(0), width // head_dim, head_dim, pairs_of(rotation))
    return out


@triton.jit
def _rotate(x, rotation, out, stride, HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr):
    await_inputs()
    row = program(0)
    _move_heads(x + row * stride, out + row * HEADS * DIM, rotation, row, HEADS, DIM, PAIRS)


def store(
    step: Pass, dtype: torch.dtype, k: Tensor, v: Tensor, owner: str, keys: Keys, rotation: Tensor | None = None
) -> None:
    launch(
        _store,
        (len(k), 2),
        *(k, v, rotation, step.slots, *step.cache.pages[owner], k.stride(0), v.stride(0)),
        *(keys.heads, keys.key_dim, keys.value_dim, pairs_of(rotation)),
    )


@triton.jit
def _store(
    k,
    v,
    rotation,
    slots,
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
    slot = tl.load(slots + row).to(tl.int64)
    if slot == NO_SLOT:
        return
    if tl.program_id(1) == 0:
        _move_heads(k + row * k_stride, key_pages + slot * HEADS * KEY_DIM, rotation, row, HEADS, KEY_DIM, PAIRS)
    else:
        _move_heads(v + row * v_stride, value_pages + slot * HEADS * VALUE_DIM, None, row, HEADS, VALUE_DIM, 0)


def describe_pools(pools: list[Tensor]) -> Tensor:
    """Each pool's address and the 32-bit words in one of its pages, for `copy_page`."""
    return torch.tensor([[pool.data_ptr(), pool[0].nbytes // 4] for pool in pools], device=pools[0].device)


def copy_page(pools: Tensor, source: int, target: int) -> None:
    """In every pool at once: beams fork at each step, and a launch for each layer would cost more than the step."""
    launch(_copy_page, (len(pools),), pools, source, target, 4096, num_warps=8)


@triton.jit(do_not_specialize=["source", "target"])
def _copy_page(pools, source, target, BLOCK: tl.constexpr):
    await_inputs()
    pool = tl.load(pools + 2 * tl.program_id(0)).to(tl.pointer_type(tl.int32))
    words = tl.load(pools + 2 * tl.program_id(0) + 1)
    for block in range(0, words, BLOCK):
        word = block + tl.arange(0, BLOCK)
        tl.store(pool + target * words + word, tl.load(pool + source * words + word, word < words), word < words)
