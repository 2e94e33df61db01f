"""SST-2 from the frozen vectors of a pretrained encoder and a pretrained decoder, each of 6 layers of width 768.

`python -m benchmarks.sentiment FOLDER` reads train.jsonl and validation.jsonl with `text` and `label`.
"""

from pathlib import Path

import numpy as np

import fourfold
from benchmarks.command import new_parser, read_rows
from fourfold.analysis.comparison.verdict import gap

MODELS = ("distilbert/distilbert-base-uncased", "distilbert/distilgpt2")
DRAWS, ROWS = 3, 1500  # each draw has training rows of its own
PENALTIES = np.logspace(1, 5, 9)


def predicted(vectors: np.ndarray, labels: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """By ridge regression, with the penalty that does best when each training row is left out."""
    mean, deviation, targets = vectors.mean(0), vectors.std(0), labels - labels.mean()
    left, values, right = np.linalg.svd((vectors - mean) / deviation, full_matrices=False)

    def left_out_error(penalty: float) -> float:
        kept = values**2 / (values**2 + penalty)
        return np.mean(((targets - left @ (kept * (targets @ left))) / (1 - left**2 @ kept)) ** 2)

    weights = (values / (values**2 + min(PENALTIES, key=left_out_error)) * (targets @ left)) @ right
    return (unseen - mean) / deviation @ weights + labels.mean() > 0.5


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    train, held = (read_rows(folder / f"{name}.jsonl") for name in ("train", "validation"))
    if len(train) < DRAWS * ROWS:
        parser.error(f"train.jsonl has {len(train):,} rows, but {DRAWS * ROWS:,} are needed.")
    rows = [train[index] for index in np.random.default_rng(0).permutation(len(train))[: DRAWS * ROWS]] + held
    labels, marks = np.array([row["label"] for row in rows]), []
    for name in MODELS:
        vectors = fourfold.load(name).embed([row["text"] for row in rows])
        draws = (slice(draw * ROWS, (draw + 1) * ROWS) for draw in range(DRAWS))
        answers = [predicted(vectors[draw], labels[draw], vectors[-len(held) :]) for draw in draws]
        marks.append(100.0 * (np.array(answers) == labels[-len(held) :]))
        print(f"{name}: {marks[-1].mean():.1f}% ± {marks[-1].mean(1).std(ddof=1):.1f}")
    found = gap(*marks, np.ones(len(held)))
    print(f"The encoder leads by {found.size:.1f} ± {found.margin:.1f} points.")


if __name__ == "__main__":
    main()
