"""What the GPU backend's number formats cost a real model. Runs on the CPU, so it needs no GPU.

    python -m benchmarks.gpu_quality MODEL TEXT_FILE

The reference backend runs with each weight as the GPU stores it, and each product's input rounded to bfloat16.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fourfold
from benchmarks import accuracy
from benchmarks.command import new_parser, read_text
from benchmarks.text import first_tokens
from fourfold.backends.cuda.weights import bits_of, dequantize, quantize
from fourfold.model import ops

TOKENS = 512


def rounding(names: dict[torch.Tensor, str], precision: str, op: Callable[..., Any], *given: Any, **named: Any) -> Any:
    if op.__name__ != "linear":
        return op(*given, **named)
    x, weight, *rest = given
    bits = bits_of(names[weight], precision)
    stored = dequantize(quantize(weight, bits, weight.device)) if bits else weight.bfloat16()
    return op(x.bfloat16().float(), stored, *rest, **named)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    model: Any = fourfold.load(arguments.model, precision="float32", device="cpu", backend="reference")
    ids = first_tokens(model, read_text(arguments.text), TOKENS)
    names = {tensor: name for name, tensor in model.engine.backend.model.named_parameters()}
    exact = model.logits(ids)
    for precision in ("bfloat16", "int8", "int4"):
        with ops.intercepted(partial(rounding, names, precision)):
            found = accuracy.divergence(model.logits(ids), exact)
        print(f"{precision}: mean KL {found['kl']:.4f}, same top token {found['top1']:.1%}, over {TOKENS} tokens")


if __name__ == "__main__":
    main()
