"""The uses of a head that gives one row of scores to a text or a pair: classes, zero-shot labels and relevance."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fourfold.engine import Input
from fourfold.errors import InputError, TaskError, shown
from fourfold.families import Checkpoint
from fourfold.tasks.arguments import Pair, string, strings
from fourfold.tasks.findings import Label, Ranked
from fourfold.tasks.reader import Reader, best, mean_by_tokens, sigmoid, softmax
from fourfold.tasks.windows import consecutive, overlapping, room_beside, truncated_pair

HYPOTHESIS = "This example is {}."
_RELEVANT = ("label_1", "1", "relevant", "true", "yes")  # what rerankers with two classes call the second

Windows = tuple[list[Input], list[range]]


def classify(reader: Reader, texts: list[str | Pair], multi_label: bool | None = None) -> list[list[Label]]:
    problem = reader.checkpoint.problem_type
    if multi_label is None:
        multi_label = problem == "multi_label_classification"
    elif problem == "regression":
        raise InputError("This is a regression model, whose scores are not probabilities. Leave multi_label out.")
    activate: Callable[[NDArray[np.floating]], NDArray[np.floating]] = softmax
    if problem == "regression":
        activate = np.asarray
    elif multi_label or reader.width == 1:
        activate = sigmoid
    items = [(text,) if isinstance(text, str) else (_prompted(reader, text[0]), text[1]) for text in texts]
    encoded = reader.encode([part for item in items for part in item])

    def prepare(text: str | Pair) -> Windows:
        ids = next(encoded)
        if not isinstance(text, str):
            return _pair_windows(reader, ids, next(encoded), consecutive)
        frame = reader.frames.single
        windows = consecutive(len(ids), reader.limit - frame.size)[: 1 if reader.truncate else None]
        return [reader.pooled(frame.wrap(ids[window.start : window.stop])) for window in windows], windows

    return [
        _ranked_labels(reader.checkpoint.labels, mean_by_tokens(activate(np.concatenate(outputs)), windows))
        for outputs, windows in reader.run(texts, prepare)
    ]


def classify_zero_shot(
    reader: Reader, texts: list[str | Pair], labels: object, template: str, multi_label: bool
) -> list[list[Label]]:
    """Ask an entailment model whether each text implies each label's hypothesis."""
    verdicts = _verdicts(reader.checkpoint)
    names = _candidates(labels)
    if string(template, "hypothesis_template").count("{}") != 1:
        raise InputError(f"hypothesis_template needs one {{}} where the label goes, as in {HYPOTHESIS!r}.")
    hypotheses = list(reader.encode([template.replace("{}", name) for name in names]))
    longest = max(map(len, hypotheses))
    room = reader.limit - reader.frames.pair.size

    def prepare(ids: list[int]) -> Windows:
        # Every label meets the same windows, so that they compete on the same evidence.
        windows = consecutive(len(ids), room_beside("The longest hypothesis", longest, len(ids), room))
        windows = windows[: 1 if reader.truncate else None]
        return [_pair(reader, ids[w.start : w.stop], hypothesis) for w in windows for hypothesis in hypotheses], windows

    results = []
    for outputs, windows in reader.run(reader.encode(list(_without_pairs(texts))), prepare):
        logits = np.concatenate(outputs).reshape(len(windows), len(names), -1)[..., verdicts]
        scores = softmax(logits)[..., 0] if multi_label or len(names) == 1 else softmax(logits[..., 0])
        results.append(_ranked_labels(names, mean_by_tokens(scores, windows)))
    return results


def rerank(reader: Reader, query: str, documents: list[str]) -> list[Ranked]:
    labels = reader.checkpoint.labels
    if not scores_relevance(reader.checkpoint):
        raise TaskError(
            f"This {reader.checkpoint.spec.architecture}, {reader.checkpoint.source}, scores {', '.join(labels[:8])} "
            "rather than relevance. Use a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2, "
            "or classify (query, document) pairs."
        )
    query_ids = next(reader.encode([_prompted(reader, query)]))
    logits = np.empty(len(documents))
    results = reader.run(reader.encode(documents), lambda ids: _pair_windows(reader, query_ids, ids, overlapping))
    for index, (outputs, _) in enumerate(results):
        # With two classes the second is "relevant", and the difference is its logit.
        logits[index] = max(row[0, 0] if reader.width == 1 else row[0, 1] - row[0, 0] for row in outputs)
    scores = logits if rerank_scale(reader.checkpoint) == "logit" else sigmoid(logits)
    return [Ranked(index, float(scores[index])) for index in best(logits, len(logits)).tolist()]


def scores_relevance(checkpoint: Checkpoint) -> bool:
    labels = checkpoint.labels
    return len(labels) < 2 or (len(labels) == 2 and labels[1].lower() in _RELEVANT)


def rerank_scale(checkpoint: Checkpoint) -> Literal["logit", "probability"]:
    return "logit" if checkpoint.score_activation == "identity" else "probability"


def _prompted(reader: Reader, first: str) -> str:
    """A cross-encoder's default prompt goes before the first text of a pair."""
    return (reader.checkpoint.pipeline.default_prompt or "") + first


def _pair(reader: Reader, first: list[int], second: list[int]) -> Input:
    frame = reader.frames.pair
    return reader.pooled(frame.wrap(first, second), frame.segments(len(first), len(second)))


def _pair_windows(
    reader: Reader, first: list[int], second: list[int], cut: Callable[[int, int], list[range]]
) -> Windows:
    """The shorter text whole, beside each window of the longer."""
    room = reader.limit - reader.frames.pair.size
    if len(first) + len(second) <= room:
        return [_pair(reader, first, second)], [range(room)]
    if reader.truncate:
        kept_first, kept_second = truncated_pair(len(first), len(second), room)
        return [_pair(reader, first[:kept_first], second[:kept_second])], [range(room)]
    shorter, longer = sorted((len(first), len(second)))
    try:
        windows = cut(longer, room_beside("Even the shorter of the two texts", shorter, longer, room))
    except InputError as error:
        raise InputError(f"{error} Or pass truncate=True to cut both.") from None
    if len(first) > len(second):
        return [_pair(reader, first[window.start : window.stop], second) for window in windows], windows
    return [_pair(reader, first, second[window.start : window.stop]) for window in windows], windows


def _ranked_labels(names: Sequence[str], scores: NDArray[np.floating]) -> list[Label]:
    return sorted(map(Label, names, scores.tolist()), key=lambda label: -label.score)


def _verdicts(checkpoint: Checkpoint) -> list[int]:
    """The classes that say yes and no to a hypothesis."""
    names = [label.lower() for label in checkpoint.labels]
    yes = [index for index, name in enumerate(names) if name.startswith("entail")]
    no = [index for index, name in enumerate(names) if name.startswith("contradict") or len(names) == 2]
    no = [index for index in no if index not in yes]
    if not yes or not no:
        raise TaskError(
            f"This {checkpoint.spec.architecture}, {checkpoint.source}, knows only its own labels "
            f"({', '.join(checkpoint.labels[:8])}). Choosing among others needs a model with entailment and "
            "contradiction labels, such as facebook/bart-large-mnli. Or leave labels out."
        )
    return [yes[0], no[0]]


def _candidates(labels: object) -> list[str]:
    try:
        names, single = strings(labels, "Each label")
    except InputError as error:
        raise InputError(error.reason) from None  # an index would be taken for a text's
    if single or not names or not all(name.strip() for name in names) or len(set(names)) < len(names):
        raise InputError(f"labels must be a list of different names, such as ['sport', 'travel'], not {shown(labels)}.")
    return names


def _without_pairs(texts: list[str | Pair]) -> Iterator[str]:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError("Zero-shot classification takes single texts, not pairs. Put several in a list.", index)
        yield text
