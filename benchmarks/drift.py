"""How far int8 and int4 drift from float32, by kind of text: `python -m benchmarks.drift FILE`.

FILE is JSON Lines with a `kind` and a `text` in each row.
"""

from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np

import fourfold
from benchmarks import accuracy
from benchmarks.command import new_parser, read_rows, table_head, table_row
from benchmarks.inputs import TRANSLATION_PREFIX
from benchmarks.text import encode
from benchmarks.workspace import CHECKPOINTS
from fourfold.engine import Input

MODELS = ("minilm", "bert", "smollm", "t5", "gpt2")
TOKENS = 128


def outputs(name: str, model: fourfold.Model, exact: fourfold.Model, text: str) -> np.ndarray:
    """Embeddings, or logits at each position. An encoder-decoder's follow the float32 model's own translation."""
    ids = encode(model, TRANSLATION_PREFIX * (name == "t5") + text)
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
    parser = new_parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--precisions", nargs="+", default=["int8"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rows", type=int, default=2, help="of each kind (default: %(default)s)")
    arguments = parser.parse_args()
    texts = defaultdict(list)
    for row in read_rows(arguments.file):
        texts[row["kind"]].append(row["text"])
    print(table_head(["Model", "Measure"], ["Mean", *texts]))
    for name in arguments.models:
        exact = fourfold.load(CHECKPOINTS[name], precision="float32", device="cpu")
        for precision in arguments.precisions:
            model, figures = fourfold.load(CHECKPOINTS[name], precision=precision, device="cpu"), []
            measure = "cosine" if name in ("minilm", "bert") else "kl"
            for rows in texts.values():
                both = [[outputs(name, m, exact, text) for text in rows[: arguments.rows]] for m in (model, exact)]
                figures.append(accuracy.compare(name, *map(np.concatenate, both))[measure])
            cells = (f"{figure:.5f}" for figure in (mean(figures), *figures))
            print(table_row(f"{name} {precision}", measure, *cells), flush=True)


if __name__ == "__main__":
    main()
