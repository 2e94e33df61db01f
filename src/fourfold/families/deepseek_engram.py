"""What Engram's addresses are made from. No checkpoint stores it: it follows from the config and the tokenizer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import TYPE_CHECKING

import numpy as np
import tokenizers
from tokenizers import normalizers

from fourfold.errors import CheckpointError
from fourfold.spec.deepseek import Hashes, Int64, StreamLayer

if TYPE_CHECKING:
    from torch import Tensor

    from fourfold.families.checkpoint import Checkpoint


def hashes(layers: list[int], longest: int, heads: int, least_rows: int, padding: int, classes: int) -> list[Hashes]:
    """For each layer. No prime serves twice, and the multipliers are odd numbers too small to overflow 63 bits."""
    primes, found = _primes_from(least_rows), []
    for layer in layers:
        halves = np.random.default_rng(10007 * layer).integers(0, (2**63 - 1) // classes // 2, longest, np.int64)
        multipliers = tuple(Int64(2 * half + 1) for half in halves.tolist())
        found.append(Hashes(multipliers, tuple(islice(primes, (longest - 1) * heads)), padding, classes))
    return found


def _primes_from(least: int) -> Iterator[Int64]:
    return (Int64(n) for n in count(max(2, least)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def token_classes(tokenizer: tokenizers.Tokenizer) -> list[int]:
    """Each token's class. Tokens share one if they differ only in case, accents or spacing."""
    spaces = normalizers.Replace(tokenizers.Regex(r"[ \t\r\n]+"), " ")
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase(), spaces]
    fold, strip = normalizers.Sequence(steps).normalize_str, normalizers.Strip().normalize_str

    def label(token: int, text: str) -> str:
        if "\ufffd" in text:  # part of a character, which only the vocabulary can tell from the others
            return tokenizer.id_to_token(token) or text
        folded = fold(text)
        return folded if folded == " " else strip(folded) or text

    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())], skip_special_tokens=False)
    numbers: dict[str, int] = {}
    return [numbers.setdefault(label(token, text), len(numbers)) for token, text in enumerate(texts)]


def derived(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The parameter that holds the tokens' classes, for each layer that has an Engram step."""
    import torch

    engrams = {
        f"{name}.layers.{index}.engram.classes": layer.engram
        for name, stack in checkpoint.spec.stacks.items()
        for index, layer in enumerate(stack.layers)
        if isinstance(layer, StreamLayer) and layer.engram
    }
    if not engrams:
        return {}
    if checkpoint.tokenizer is None:
        raise CheckpointError(
            f"{checkpoint.folder} has no tokenizer.json, from which Engram's addresses are worked out. Add the model's."
        )
    classes, engram = token_classes(checkpoint.tokenizer.backend), next(iter(engrams.values()))
    if max(classes) + 1 != engram.hashes.classes:
        raise CheckpointError(
            f"The tokenizer in {checkpoint.folder} has {max(classes) + 1} classes of token, but the config's "
            f"engram_compressed_vocab_size is {engram.hashes.classes}. Use the tokenizer that belongs to this model."
        )
    # A token table may have spare rows past the tokenizer's last id. No text has those tokens.
    classes += [0] * (engram.vocabulary - len(classes))
    return dict.fromkeys(engrams, torch.tensor(classes[: engram.vocabulary], dtype=torch.float32))
