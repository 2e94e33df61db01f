"""Keys and values of eight or four bits, in plain PyTorch. The CPU kernels answer to this definition.

Each head's vector is rotated, so that no channel stands out, and stored as codes with one unit. A page of a lasting
cache stores only how each key differs from a prediction: the page's base for the first, then a mean of those before.
Windows go without, since a replay may start them in the middle of a page.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.batch import PAGE_TOKENS
from fourfold.model.formats import E2M1, Code, from_e4m3, to_e4m3
from fourfold.spec.packing import CHANNELS, GAINS, LEAST_E4M3, LEAST_UNIT, PACKINGS, hartley, padded


def _to_e4m3(x: Tensor) -> Tensor:
    return to_e4m3(torch.where(x.abs() < LEAST_E4M3 / 2, 0.0, x.abs().clamp(min=LEAST_E4M3).copysign(x)))


def _to_int8(x: Tensor) -> Tensor:
    return x.round().clamp(-127, 127).to(torch.int8).view(torch.uint8)


_CODES = {
    "int8": Code(8, _to_int8, lambda codes: codes.view(torch.int8).float()),
    "fp8": Code(8, _to_e4m3, from_e4m3),
    "fp4": E2M1,
}


@cache
def _rotation(width: int, device: torch.device) -> Tensor:
    runs, signs = torch.arange(width // CHANNELS), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    matrix = torch.tensor(hartley(len(runs)))[runs[:, None] * runs % len(runs)]
    while len(matrix) < width:
        matrix = torch.kron(matrix, signs)
    return matrix.to(device)


def rotate(x: Tensor) -> Tensor:
    """Its own inverse, but for the padding."""
    width = padded(x.shape[-1])
    return functional.pad(x.float(), (0, width - x.shape[-1])) @ _rotation(width, x.device)


def encode(x: Tensor, kv: str) -> Tensor:
    """Rotated vectors as rows of bytes: the codes, then the unit."""
    code, largest = _CODES[kv], x.abs().amax(-1, keepdim=True)
    shares = x.new_tensor([1 / peak for peak in PACKINGS[kv].peaks])
    units = (largest * shares).clamp(min=LEAST_UNIT).bfloat16()[..., None]  # [..., peaks, 1]
    scaled = x[..., None, :] * (1 / units.float())
    codes = code.encode(scaled)
    errors = (scaled - code.decode(codes)).square().sum(-1) * (units[..., 0] / units[..., 0, :].float()).square()
    rows = torch.cat([codes, units.view(torch.uint8)], dim=-1)
    return rows.take_along_dim(errors.argmin(-1)[..., None, None], dim=-2).squeeze(-2)


def decode(rows: Tensor, kv: str) -> Tensor:
    units = rows[..., -2:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
    return _CODES[kv].decode(rows[..., :-2]) * units.float()


def write(pages: Tensor, first: int, x: Tensor, kv: str) -> None:
    """Put vectors [count, heads, dim] in consecutive slots of some pages [pages, slots, heads, bytes], from `first`.

    Pages that predict have one slot more, for their base.
    """
    x, places = rotate(x), torch.arange(first, first + len(x), device=x.device)
    page, slot = places // PAGE_TOKENS, places % PAGE_TOKENS
    if pages.shape[1] == PAGE_TOKENS:
        pages[page, slot] = encode(x, kv)
        return
    pages[page[slot == 0], -1] = encode(x[slot == 0], kv)
    prediction = decode(pages[:, -1], kv)
    for index in range(min(PAGE_TOKENS, first + len(x))):
        if index >= first or first + len(x) > PAGE_TOKENS:
            fresh = page[slot == index]
            pages[fresh, index] = encode(x[slot == index] - prediction[fresh], kv)
        prediction += GAINS[index] * decode(pages[:, index], kv)


def read(pages: Tensor, first: int, count: int, dim: int, kv: str) -> Tensor:
    """What `write` was given, but for rounding."""
    x = decode(pages, kv)
    if pages.shape[1] > PAGE_TOKENS:
        steps = torch.cat([x[:, -1:], x[:, :-2] * x.new_tensor(GAINS[:-1])[:, None, None]], dim=1)
        x = x[:, :-1] + steps.cumsum(1)
    return rotate(x.flatten(0, 1)[first : first + count])[..., :dim]
