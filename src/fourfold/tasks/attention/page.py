"""The interactive page. Of a long text it holds each row's strongest weights, and how much the rest add up to."""

from __future__ import annotations

import base64
import zlib
from html import escape
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fourfold.backends.threads import torch_threads
from fourfold.pages import shell
from fourfold.tasks.attention.result import Attention, Layer, Source

_MOST_WEIGHTS = 2**23  # about 20 MB of page
_FEW_WEIGHTS = 2**20  # so many are all kept, in 16 bits. More are kept in 8
_MOST_IN_A_ROW = 64
_THUMBNAIL = 32  # cells on a side


def page(attention: Attention, most_weights: int = _MOST_WEIGHTS) -> str:
    rows = sum(layer.heads * layer.queries for layer in attention.layers)
    kept = max(1, _FEW_WEIGHTS // rows, min(_MOST_IN_A_ROW, most_weights // rows))
    stored = sum(layer.heads * layer.queries * min(kept, _columns(layer)) for layer in attention.layers)
    levels = 2**16 - 1 if stored <= _FEW_WEIGHTS else 2**8 - 1
    selections: dict[str, int] = {}  # several layers share one
    with torch_threads(attention.threads):
        layers = [_described(layer, selections) | _packed(layer, kept, levels) for layer in attention.layers]
    data = {
        "architecture": attention.architecture,
        "sequence": attention.sequence.texts,
        "target": attention.target and attention.target.texts,
        "written": attention.written.texts,
        "prompt": attention.prompt_tokens,
        "replay": attention.replay,
        "levels": levels,
        "layers": layers,
        "selections": list(selections),
    }
    scripts = "".join(shell.asset(f"attention{part}.js") for part in ("-data", "-matrix", ""))
    body = f'<header><h1>{escape(attention.model)}</h1><p class="muted" id="about"></p></header>'
    body += shell.asset("attention.html")
    return shell.document(
        f"Attention in {attention.model}", body, style=shell.asset("attention.css"), script=scripts, data=data
    )


def _columns(layer: Layer) -> int:
    return sum(source.columns for source in layer.sources)


def _described(layer: Layer, selections: dict[str, int]) -> dict[str, Any]:
    def described(source: Source) -> dict[str, Any]:
        found = {name: getattr(source, name) for name in ("kind", "columns", "origin", "ratio", "heads")}
        found |= {"behind": source.visibility.behind, "ahead": source.visibility.ahead}
        if source.selected is not None:
            bits = _deflated(np.packbits(source.mask(layer.queries), bitorder="little").tobytes())
            found |= {"selection": selections.setdefault(bits, len(selections)), "count": source.selected.shape[1]}
        return found

    found = {name: getattr(layer, name) for name in ("group", "number", "heads", "queries", "keys")}
    replayed = None if layer.replayed is None else layer.replayed.start
    return found | {"sources": list(map(described, layer.sources)), "replayed": replayed}


def _packed(layer: Layer, kept: int, levels: int) -> dict[str, Any]:
    """`rows` is three arrays: the columns, as steps from the last; their weights; and each source's whole share."""
    kept, count = min(kept, _columns(layer)), len(layer.sources)
    columns, values = (torch.zeros(layer.heads, layer.queries, kept, dtype=kind) for kind in (torch.long, torch.float))
    shares = torch.zeros(layer.heads, layer.queries, count)
    height, width = min(_THUMBNAIL, layer.queries), min(_THUMBNAIL, layer.keys)
    owner = torch.cat([torch.full((each.columns,), index) for index, each in enumerate(layer.sources)])
    token = torch.cat([torch.arange(each.columns) * each.ratio for each in layer.sources])
    cell, band = owner * width + token * width // layer.keys, torch.arange(layer.queries) * height // layer.queries
    thumbnail = torch.zeros(layer.heads, height, count * width)
    for run, block in layer.blocks(range(layer.queries)):
        (weights, places), rows = map(torch.from_numpy, block), slice(run.start, run.stop)
        best = weights.topk(min(kept, len(places)), sorted=False).indices.sort().values
        columns[:, rows, -best.shape[2] :], values[:, rows, -best.shape[2] :] = places[best], weights.gather(2, best)
        sizes = torch.bincount(owner[places], minlength=count).tolist()
        shares[:, rows] = torch.stack([part.sum(2) for part in weights.split(sizes, 2)], 2)
        bands, sizes = band[rows].unique_consecutive(return_counts=True)
        for index, part in zip(bands, weights.split(sizes.tolist(), 1), strict=True):
            thumbnail[:, index].index_add_(1, cell[places], part.sum(1))
    thumbnail /= torch.bincount(band)[:, None]
    steps = np.diff(columns.numpy(), prepend=0)
    return {
        "kept": kept,
        "rows": _words(steps, _rounded(values, levels), _rounded(shares, levels)),
        "thumbnail": {"height": height, "width": width, "cells": _words(_rounded(thumbnail, 255))},
    }


def _rounded(weights: torch.Tensor, levels: int) -> NDArray[np.float32]:
    """By their square roots, which keeps small ones apart."""
    return (weights.nan_to_num().clamp(0, 1).sqrt() * levels).round().numpy()


def _words(*arrays: NDArray[Any]) -> str:
    """16-bit numbers, with all the low bytes before the high ones, since those are mostly 0."""
    words = np.concatenate([array.astype("<u2").ravel() for array in arrays])
    return _deflated(words.view(np.uint8).reshape(-1, 2).T.tobytes())


def _deflated(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 4)).decode()
