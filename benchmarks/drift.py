"""How far int8 and int4 drift from float32, by kind of text: `python -m benchmarks.drift FILE`.

FILE is JSON Lines with a `kind` and a `text` in each row.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np

import fourfold
from benchmarks import accuracy
from benchmarks.inputs import TRANSLATION_PREFIX
from benchmarks.workspace import CHECKPOINTS
from fourfold.engine import Input

MODELS = {name: CHECKPOINTS[name] for name in ("minilm", "bert", "smollm", "t5")} | {"gpt2": "openai-community/gpt2"}
TOKENS = 128


def outputs(name: str, model: fourfold.Model, exact: fourfold.Model, text: str) -> np.ndarray:
    """Embeddings, or logits at each position. An encoder-decoder's follow the float32 model's own translation."""
    assert model.checkpoint.tokenizer
    ids = model.checkpoint.tokenizer.encode(TRANSLATION_PREFIX * (name == "t5") + text)
    ids = ids[:-1][: TOKENS - 1] + ids[-1:]
    if name == "minilm":
        return model.embed([ids])
    if name == "bert":  # single tokens' states, which is stricter than their mean
        states = [Input(ids, range(position, position + 1)) for position in range(0, len(ids), 48)]
        return np.concatenate(model.engine.forward("embedding", states))
    if name == "t5":
        return model.logits(ids, [accuracy.T5_START, *exact.generate(ids, max_tokens=24).token_ids[:-1]])
    return model.logits(ids)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drift", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--precisions", nargs="+", default=["int8"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", type=int, default=2, help="of each kind (default: %(default)s)")
    arguments = parser.parse_args()
    texts = defaultdict(list)
    with arguments.file.open(encoding="utf-8") as file:
        for row in map(json.loads, file):
            texts[row["kind"]].append(row["text"])
    print("| Model | Measure | Mean |", " | ".join(texts), "|\n" + "|---" * (3 + len(texts)) + "|")
    for name in arguments.models:
        exact = fourfold.load(MODELS[name], precision="float32", device="cpu")
        for precision in arguments.precisions:
            model, figures = fourfold.load(MODELS[name], precision=precision, device="cpu"), []
            measure = "cosine" if name in ("minilm", "bert") else "kl"
            for rows in texts.values():
                both = [[outputs(name, m, exact, text) for text in rows[: arguments.rows]] for m in (model, exact)]
                figures.append(accuracy.compare(name, *map(np.concatenate, both))[measure])
            cells = " | ".join(f"{figure:.5f}" for figure in (mean(figures), *figures))
            print(f"| {name} {precision} | {measure} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
